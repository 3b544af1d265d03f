dim K = 2
dim J = 2
dim N, D
param w[K] : simplex
param mu[K, D], L[K, D, J] : real
param psi[D] : positive
for i in N:
    latent z[i] ~ Categorical(w)
    latent f[i] ~ MvNormal(0, eye(J))
    observed y[i] ~ MvNormal(mu[z[i]] + L[z[i]] @ f[i], diag(psi))
