dim N
input x[N] : real
param mu : real
for i in N by x:
    observed y[i] ~ Normal(mu, 1)
