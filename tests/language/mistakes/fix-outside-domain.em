param sd : positive
fix sd = -1
