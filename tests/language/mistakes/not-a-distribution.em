dim N
param mu : real
for i in N:
    observed y[i] ~ mu + 1
