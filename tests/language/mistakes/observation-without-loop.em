param mu : real
observed y ~ Normal(mu, 1)
