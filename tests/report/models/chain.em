dim K = 2
dim T
param start[K], move[K, K] : simplex
param shape[K], rate[K]    : positive

for t in T:
    latent   z[t] ~ Categorical(move[z[t-1]]) initially Categorical(start)
    observed y[t] ~ Gamma(shape[z[t]], rate[z[t]])
