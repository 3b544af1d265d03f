dim N
param mu : real
param spare : real
for i in N:
    observed y[i] ~ Normal(mu, 1)
