param a[3] : real
