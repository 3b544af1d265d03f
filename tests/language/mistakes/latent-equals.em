dim N
param mu : real
for i in N:
    latent u[i] = mu
