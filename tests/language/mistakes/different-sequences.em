dim N
dim G
input g[N] : G
param sd : positive
for i in N by g:
    latent u[i] ~ Normal(u[i-1], sd) initially Normal(0, 1)
for i in N:
    observed y[i] ~ Normal(u[i-1], 1) initially Normal(0, 1)
