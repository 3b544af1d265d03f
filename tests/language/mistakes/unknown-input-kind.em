dim N
input a[N] : integer
