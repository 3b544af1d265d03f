dim N
dim K = 2
param m[K] : real
for i in N:
    observed y[i] ~ Normal(max(m[k] for k in K), 1)
