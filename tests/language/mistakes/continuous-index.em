dim N
dim K = 2
input x[N] : real
param m[K] : real
for i in N:
    observed y[i] ~ Normal(m[x[i]], 1)
