dim N
for i in N:
    observed y[i] ~ Categorical([0.5, 0.6])
