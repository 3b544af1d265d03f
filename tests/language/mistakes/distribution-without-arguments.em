dim N
for i in N:
    observed y[i] ~ Normal
