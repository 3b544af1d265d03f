dim N, D
dim J = 1
param L[D,J] : real
param nu, s : positive
for i in N:
    latent u[i] ~ Gamma(nu/2, nu/2)
    latent f[i] ~ MvNormal(0, eye(J) / u[i])
    observed y[i] ~ MvNormal(L @ f[i], s * eye(D) / u[i])
