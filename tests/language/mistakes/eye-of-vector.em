dim N
dim D
param v[D] : real
for i in N:
    observed y[i] ~ MvNormal(v, eye(v))
