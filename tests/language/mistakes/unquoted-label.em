dim J = [left, right]
