input a : real
