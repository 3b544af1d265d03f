dim N, C, S
input class[N] : C
input school[C] : S
param mu : real
param a, b, c : positive
for s in S:
    latent v[s] ~ Normal(mu, a)
for g in C:
    latent u[g] ~ Normal(v[school[g]], b)
for i in N:
    observed y[i] ~ Normal(u[class[i]], c)
