param sd : positive
prior sd ~ Poisson(1)
