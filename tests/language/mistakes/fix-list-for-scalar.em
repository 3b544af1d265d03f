param mu : real
fix mu = [1, 2]
