dim N
dim S = ["low", "high"]
input s[N] : S
param mu : real
for i in N:
    observed y[i] ~ Normal(mu * s[i], 1)
