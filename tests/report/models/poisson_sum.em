dim N
input e[N] : positive
param a, b : positive
for i in N:
    latent s[i] ~ Poisson(a * e[i])
    latent n[i] ~ Poisson(b)
    observed y[i] = s[i] + n[i]
