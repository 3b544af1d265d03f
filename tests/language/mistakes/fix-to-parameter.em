dim K = 2
param mu : real
param m[K] : real
fix m[0] = mu
