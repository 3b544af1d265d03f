dim N
dim K = 2
param w[K] : simplex
param m[K] : real
for i in N:
    observed y[i] ~ Normal(m[w], 1)
