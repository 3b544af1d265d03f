dim N
param mu : real
param sd : positive
for i in N:
    observed y[i] ~ Nromal(mu, sd)
