dim K = 2
dim D
param a[K, D] : covariance
