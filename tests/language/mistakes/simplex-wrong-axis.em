dim N
dim K = 2
param move[K, K] : simplex
for i in N:
    observed y[i] ~ Categorical(move[:, 0])
