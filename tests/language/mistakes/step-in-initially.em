dim N
input x[N] : real
param mu : real
for i in N:
    observed y[i] ~ Normal(mu * x[i-1], 1) initially Normal(x[i-1], 1)
