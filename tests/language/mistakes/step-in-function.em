dim N
param mu : real
for i in N:
    latent u[i] ~ Normal(mu, 1)
    observed y[i] = u[i] - u[i-1]
