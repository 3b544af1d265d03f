dim N
param mu : real
for i in N:
    observed y[i] ~ Truncated(Normal(0, 1), mu, inf)
