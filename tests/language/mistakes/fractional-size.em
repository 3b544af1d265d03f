dim J = 2.5
