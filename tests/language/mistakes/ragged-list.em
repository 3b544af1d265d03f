dim N
for i in N:
    observed y[i] ~ Normal([[1, 2], 3][0, 0], 1)
