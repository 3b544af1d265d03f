dim N
param mu : real
for i in N:
    prior mu ~ Normal(0, 1)
