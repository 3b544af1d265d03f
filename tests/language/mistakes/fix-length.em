dim K = 2
param m[K] : real
fix m = [1, 2, 3]
