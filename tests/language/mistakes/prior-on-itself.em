param mu : real
prior mu ~ Normal(mu, 1)
