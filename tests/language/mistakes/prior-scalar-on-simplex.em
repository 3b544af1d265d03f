dim K = 2
param w[K] : simplex
prior w ~ Normal(0, 1)
