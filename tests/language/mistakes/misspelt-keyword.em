dim N
param mu : real
for i in N:
    observe y[i] ~ Normal(mu, 1)
