dim T
param a, b, s : positive
for t in T:
    latent slope[t] ~ Normal(slope[t-1], b) initially Normal(0, 10)
    latent level[t] ~ Normal(level[t-1] + slope[t-1], a) initially Normal(0, 100)
    observed y[t] ~ Normal(level[t], s)
