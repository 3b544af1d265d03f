"""A derivation as SymPy's own objects, for users: `model.derivation().sympy()`."""
