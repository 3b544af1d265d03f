dim N
param mu : real
for i in N:
    observed y[i] ~ OrderedProbit(mu, [1, 0])
