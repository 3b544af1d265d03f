dim J = ["a", "a"]
