dim N
input x[N] : real
param a, b : real
param s : positive
for i in N:
    latent u[i] ~ Normal(a + b*x[i], s)
    observed y[i] = "low" if u[i] < 0 else "mid" if u[i] < 1 else "high"
