dim N
dim D
param sd : positive
param v[D] : real
for i in N:
    observed y[i] ~ MvNormal(v, sd)
