dim N, J
dim K = 2
param a[J,K] : real
for i in N:
    latent f[i] ~ MvNormal(0, eye(K))
    for j in J:
        observed y[i,j] ~ Poisson(exp(a[j] @ f[i]))
