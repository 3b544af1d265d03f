dim T
param a, b, c : positive
for t in T:
    latent slope[t] ~ Normal(slope[t-1], a) initially Normal(0, 1)
    latent level[t] ~ Normal(level[t-1] + slope[t-1], b) initially Normal(0, 10)
    observed y[t] ~ Normal(level[t], c)
