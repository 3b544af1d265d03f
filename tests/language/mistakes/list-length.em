dim N
dim K = 2
param w[K] : simplex
for i in N:
    latent z[i] ~ Categorical(w)
    observed y[i] ~ Normal([1, 2, 3][z[i]], 1)
