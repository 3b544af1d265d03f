dim N
param sd : positive
for i in N:
    observed y[i] ~ Binomial(sd, 0.5)
