dim D
param cov[D, D] : covariance
fix cov = [[1, 0], [free, 1]]
