dim N
for i in N:
    param a : real
