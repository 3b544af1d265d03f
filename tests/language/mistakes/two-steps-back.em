dim N
param mu : real
for i in N:
    observed y[i] ~ Normal(mu * y[i-2], 1) initially Normal(0, 1)
