dim N
for i in N:
    latent u[i] ~ Normal(u[i], 1)
