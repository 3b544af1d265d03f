dim N, P
dim C = 3
input x[N,P] : real
param b[P] : real
param cuts[C] : ordered
for i in N:
    observed y[i] ~ OrderedLogistic(x[i] @ b, cuts)
