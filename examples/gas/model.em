# The logarithm of gas use is a level that wanders, plus a season. Any four quarters' seasons add up to about 0.
dim T
param drift, change, scatter : positive

for t in T:
    latent   level[t] ~ Normal(level[t-1], drift) initially Normal(0, 10)
    latent   season[t] ~ Normal(-season[t-1] - season[t-2] - season[t-3], change) initially Normal(0, 1)
    observed log_gas[t] ~ Normal(level[t] + season[t], scatter)
