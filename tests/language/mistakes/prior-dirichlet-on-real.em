dim K = 2
param m[K] : real
prior m ~ Dirichlet(1)
