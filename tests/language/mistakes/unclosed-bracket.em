dim N
param mu : real
for i in N:
    latent u[i] ~ Normal(mu, 1
    observed y[i] ~ Normal(u[i], 1)
