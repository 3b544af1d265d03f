dim N
input x[N] : real
param mu : real
for i in N:
    let e[i] = mu * x[i]
    observed y[i] ~ Normal(e, 1)
