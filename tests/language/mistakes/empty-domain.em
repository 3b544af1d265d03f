param a : between 1 and 0
