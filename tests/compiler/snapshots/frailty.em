dim N, G
input g[N] : G
input time[N] : positive
input event[N] : binary
input x[N] : real
param theta, rate : positive
param b : real
for h in G:
    latent u[h] ~ Gamma(theta, theta)
for i in N:
    latent t[i] ~ Exponential(u[g[i]] * rate * exp(b*x[i]))
    observed t[i] between time[i] and (time[i] if event[i] else inf)
