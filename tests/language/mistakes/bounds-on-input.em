dim N
input x[N] : real
for i in N:
    observed x[i] between 0 and 1
