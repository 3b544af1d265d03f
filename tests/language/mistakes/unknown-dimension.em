param a[J] : real
