dim K = 2
dim N, T
param p[K], A[K,K], B[K,K] : simplex
param m[K,K] : real
for i in N, t in T:
    latent a[i,t] ~ Categorical(A[a[i,t-1]]) initially Categorical(p)
    latent b[i,t] ~ Categorical(B[b[i,t-1]]) initially Categorical(p)
    observed y[i,t] ~ Normal(m[a[i,t], b[i,t]], 1)
