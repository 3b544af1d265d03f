dim N
param mu : real
for i in N:
    observed y[i] ~ Normal(u[i], 1)
    latent u[i] ~ Normal(mu, 1)
