dim N
dim K = 2
input e[N] : positive
param k, r : positive
param g[K], h[K] : real
param move[K,K] : simplex
for i in N:
    latent z[i] ~ Categorical(softmax(g + h * e[i]))
    latent v[i] ~ Categorical(stationary(move))
    observed y[i] ~ Truncated(Gamma(k + z[i] + v[i], r), e[i], inf)
