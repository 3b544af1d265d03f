dim N
input x[N] : real
for i in N:
    observed y[i] ~ Normal(x[i] == "low", 1)
