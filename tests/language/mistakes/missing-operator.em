dim N
param mu : real
for i in N:
    observed y[i] ~ Normal(2 mu, 1)
