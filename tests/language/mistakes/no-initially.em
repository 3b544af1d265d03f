dim N
dim K = 2
param move[K, K] : simplex
for i in N:
    latent z[i] ~ Categorical(move[z[i-1]])
