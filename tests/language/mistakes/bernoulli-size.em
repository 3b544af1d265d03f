dim N
dim J = 3
param a[J] : real
for i in N:
    latent z[i] ~ Bernoulli(0.5)
    observed y[i] ~ Normal(a[z[i]], 1)
