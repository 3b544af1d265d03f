dim N
param mu : real
param s : positive
for i in N:
    latent x[i] ~ Normal(mu, s)
    observed y[i] = abs(x[i])
