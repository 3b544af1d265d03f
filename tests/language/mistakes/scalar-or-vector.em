dim N
dim D
input x[N] : real
param mu : real
param v[D] : real
param cov[D, D] : covariance
for i in N:
    observed y[i] ~ MvNormal(v, cov) if x[i] > 0 else Normal(mu, 1)
