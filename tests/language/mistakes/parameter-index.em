dim N
dim K = 2
param mu : real
param m[K] : real
for i in N:
    observed y[i] ~ Normal(m[floor(mu)], 1)
