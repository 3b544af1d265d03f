dim N
for i in N:
    latent u[i] ~ Normal(y[i-1], 1) initially Normal(0, 1)
    let mean[i] = u[i] + shift
    observed y[i] ~ Normal(mean[i], 1)
