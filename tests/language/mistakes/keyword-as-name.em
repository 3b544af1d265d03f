param prior : real
