distribution F(t | a) on reals = -t^2
