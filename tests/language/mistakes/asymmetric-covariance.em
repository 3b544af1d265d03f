dim N
param mu : real
for i in N:
    observed y[i] ~ MvNormal(mu, [[1, 0.5], [0, 1]])
