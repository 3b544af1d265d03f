param mu : real
prior mu ~ Gamma(1, 1)
