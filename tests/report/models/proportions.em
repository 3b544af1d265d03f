dim N, D
param alpha[D] : positive
for i in N:
    latent p[i] ~ Dirichlet(alpha)
    observed y[i] ~ Multinomial(p[i])
