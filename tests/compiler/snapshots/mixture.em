dim K = 2
dim N, D
param w[K] : simplex
param mu[K, D] : real
param cov[K, D, D] : covariance
for i in N:
    latent z[i] ~ Categorical(w)
    observed y[i] ~ MvNormal(mu[z[i]], cov[z[i]])
