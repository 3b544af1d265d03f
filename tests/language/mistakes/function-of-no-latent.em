dim N
input x[N] : real
for i in N:
    observed y[i] = x[i] + 1
