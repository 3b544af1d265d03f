dim N
param mu : real
for i in N:
    observed y[i] ~ Normal(mu + 1e999, 1)
