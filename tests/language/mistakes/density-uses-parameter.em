param mu : real
distribution F(t) on real = -abs(t - mu)
