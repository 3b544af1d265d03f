dim N
param mu : real
for i in N:
    latent u[i] ~ Normal(mu, 1)
    observed u[i] between 2 and 1
