dim N
param mu : real
param sd : positive
for i in N:
    latent u[i] ~ Normal(mu, 1)
    observed u[i] between sd and inf
