dim N
param mu : real
for i in N:
    observed y[i] ~ Normal(1 if mu else 0, 1)
