# Vectors, bounds, priors and a distribution of one's own.
distribution Rayleigh(x | s) on positive = log(x) - 2 * log(s) - x^2 / (2 * s^2)
dim K = 2
dim D = ["a", "b", "c"]
dim N, G, Cut
input school[N] : G
input time[N] : positive
input event[N] : binary
param μ[D], L[D, K] : real
param psi[D], scale, tau : positive
param cov[K, K] : covariance
param cuts[Cut] : ordered
param rho : between -1 and 1
fix L = [[1, 0], [free, free], [0, 1]]
prior cov ~ InverseWishart(4, eye(K))
for d in D:
    prior μ[d] ~ Normal(0, sqrt(psi[d]))

for g in G:
    latent u[g] ~ Normal(0, tau)
for i in N:
    latent f[i] ~ MvNormal(0, cov)
    latent life[i] ~ Truncated(Rayleigh(scale * exp(rho * u[school[i]])), 0.5, inf)
    observed y[i] ~ MvNormal(μ + L @ f[i], diag(psi))
    observed grade[i] ~ OrderedProbit(f[i, 0], cuts)
    observed life[i] between time[i] and (time[i] if event[i] else inf)
