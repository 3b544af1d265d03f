param mu : real
observed y[i] ~ Normal(mu, 1)
