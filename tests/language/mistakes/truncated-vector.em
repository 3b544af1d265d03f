dim N
dim D
param v[D] : real
param cov[D, D] : covariance
for i in N:
    observed y[i] ~ Truncated(MvNormal(v, cov), 0, 1)
