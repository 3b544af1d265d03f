dim K = 2
param w[K] : simplex
fix w = [0.5, 0.6]
