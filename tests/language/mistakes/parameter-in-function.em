dim N
param mu : real
param sd : positive
for i in N:
    latent u[i] ~ Normal(mu, 1)
    observed y[i] = u[i] > sd
