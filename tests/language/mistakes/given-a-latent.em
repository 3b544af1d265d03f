dim N
param r : positive
for i in N:
    latent n[i] ~ Poisson(r)
    observed y[i] ~ Binomial(n[i], 0.5)
    given n[i] > 0
