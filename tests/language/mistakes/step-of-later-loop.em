dim N
param mu : real
for i in N:
    observed y[i] ~ Normal(u[i-1], 1) initially Normal(0, 1)
for i in N:
    latent u[i] ~ Normal(mu, 1)
