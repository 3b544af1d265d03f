dim N
dim S = ["low", "high"]
input s[N] : S
for i in N:
    observed y[i] ~ Normal(s[i] == “low”, 1)
