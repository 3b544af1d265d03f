# A cured patient never relapses. One who has not relapsed so far may be cured, or may relapse later.
dim N, P
input x[N, P] = design(rx + node4)    # the treatment, and 1 for more than four positive lymph nodes
input time[N]   : positive            # in days
input status[N] : binary              # 1 for a relapse
param cure[P], delay[P] : real
param shape             : positive

for i in N:
    latent   cured[i] ~ Bernoulli(sigmoid(x[i] @ cure))
    latent   relapse[i] ~ Exactly(inf) if cured[i] else Weibull(shape, exp(x[i] @ delay))
    observed relapse[i] between time[i] and (time[i] if status[i] else inf)
