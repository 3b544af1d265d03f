param mu : real
latent u ~ Normal(0, 1)
prior mu ~ Normal(u, 1)
