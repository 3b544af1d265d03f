dim N
for i in N:
    observed y[i] ~ Normal([][0], 1)
