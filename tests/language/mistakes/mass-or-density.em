dim N
input x[N] : real
param mu : real
for i in N:
    observed y[i] ~ Poisson(0) if x[i] > 0 else Normal(mu, 1)
