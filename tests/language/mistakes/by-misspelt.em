dim N
dim G
input g[N] : G
param mu : real
for i in N per g:
    observed y[i] ~ Normal(mu, 1)
