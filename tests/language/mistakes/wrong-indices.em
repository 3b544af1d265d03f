dim N
param mu : real
for i in N:
    observed y ~ Normal(mu, 1)
