dim N
param sd : positive
for i in N:
    latent p[i] ~ Dirichlet(sd)
    observed y[i] ~ Bernoulli(p[i, 0])
