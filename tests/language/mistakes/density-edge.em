dim N
param sd : positive
distribution Pareto(t | least, a) on positive = log(a) + a * log(least / t) - log(t) if t >= least else -inf
for i in N:
    observed y[i] ~ Pareto(sd, 2)
