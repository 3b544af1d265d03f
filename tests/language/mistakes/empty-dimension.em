dim J = 0
