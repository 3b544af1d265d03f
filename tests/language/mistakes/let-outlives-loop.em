dim N
dim K = 2
param m[K] : real
for k in K:
    let e = m[k]
for i in N:
    observed y[i] ~ Normal(e, 1)
