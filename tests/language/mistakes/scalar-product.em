dim N
dim D
param mu : real
param v[D] : real
for i in N:
    observed y[i] ~ Normal(mu @ v, 1)
