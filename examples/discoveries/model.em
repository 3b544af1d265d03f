# Great discoveries come at a rate whose logarithm drifts, and is pulled back to its usual level.
# No rule gives the posterior of the trend: the fit maximises Jensen's bound, and importance sampling corrects it.
dim T
param usual       : real
param persistence : between -1 and 1
param spread      : positive

for t in T:
    let step = spread * sqrt(1 - persistence^2)
    latent   trend[t] ~ Normal(persistence * trend[t-1], step) initially Normal(0, spread)
    observed discoveries[t] ~ Poisson(exp(usual + trend[t]))
