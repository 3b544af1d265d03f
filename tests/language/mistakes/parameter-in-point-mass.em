dim N
param r, c : positive
for i in N:
    observed y[i] ~ Exactly(c) if i > 3 else Exponential(r)
