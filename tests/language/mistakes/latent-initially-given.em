dim T
param s : positive
for t in T:
    latent x[t] ~ Normal(x[t-1], s) initially given
    observed y[t] ~ Normal(x[t], 1)
