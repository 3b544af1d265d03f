# Every operator, and the forms of statement that the other models lack.
distribution Flat(x) on unit = 0
const c = -2.5e-1
dim Side = ['left', "right",]
dim N, J
input x[N, J], z[N] : real
param a, b[J], M[J, Side] : real
param s : positive
param r : between -1 and (1 + .5)
prior a ~ Laplace(+c, 10.)
fix M[:, "left"] = 0
let both = sum(M[j, k] for j in J, k in Side) + sum(M[j, k]^2 for j in J for k in Side)

for i in N, j in J:
    observed w[i, j] ~ Normal(b[j] + M[j, 'right'] * x[i, j], s ** 2)
for i in N:
    let inside[i] = 0 < z[i] <= 1 or z[i] >= 5 and z[i] != 6 or not z[i] > -3
    observed y[i] ~ Normal(a - x[i, :] @ b / 2 + (r if inside[i] else -r), max(s, 1,))
    observed u[i] ~ Flat()
