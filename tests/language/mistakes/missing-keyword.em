dim N
param mu : real
for i in N:
    y[i] ~ Normal(mu, 1)
