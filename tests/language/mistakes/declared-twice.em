param a, a : real
