dim N
for i in N:
