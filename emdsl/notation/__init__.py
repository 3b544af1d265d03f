"""Formulas in the model's own names, shared by the written derivation and the comments of a fitter."""
