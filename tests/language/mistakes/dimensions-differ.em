dim N
dim K = 2
dim D
param m[K] : real
param v[D] : real
param cov[D, D] : covariance
for i in N:
    observed y[i] ~ MvNormal(v + m, cov)
