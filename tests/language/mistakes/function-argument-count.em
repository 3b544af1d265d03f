dim N
param sd : positive
for i in N:
    observed y[i] ~ Normal(log(sd, 2), 1)
