dim K = 2
param w[K] : simplex
prior w ~ Dirichlet([1, 2, 3])
