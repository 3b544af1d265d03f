dim J = ["a", 1]
