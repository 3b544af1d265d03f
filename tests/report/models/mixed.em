dim N, Clinic
input clinic[N] : Clinic
param beta      : real
param tau       : positive

for g in Clinic:
    latent u[g] ~ Normal(0, tau)
for i in N:
    observed y[i] ~ Poisson(exp(beta + u[clinic[i]]))
