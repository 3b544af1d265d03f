dim N
dim K = 2
param w[K] : simplex
param m[K] : real
for i in N:
    latent z[i] ~ Categorical(w)
    observed y[i] ~ Normal(m(z[i]), 1)
