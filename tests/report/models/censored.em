dim N, P
input x[N, P] : real
param a, b[P] : real
param sigma   : positive

for i in N:
    latent   u[i] ~ Normal(a + x[i] @ b, sigma)
    observed y[i] = max(u[i], 0)
