dim N
dim K = 2
param m[K] : real
for i in N:
    observed y[i] ~ Normal(m[0, 1], 1)
