dim N
param sd : positive
for i in N:
    observed y[i] ~ Bernoulli(sd)
