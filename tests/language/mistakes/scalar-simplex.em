param a : simplex
