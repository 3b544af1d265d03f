dim N
dim K = 2
param m[K] : real
prior m ~ Normal(0, 1)
prior m[0] ~ Normal(0, 2)
for i in N:
    observed y[i] ~ Normal(m[0], 1)
