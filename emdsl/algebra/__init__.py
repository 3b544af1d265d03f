"""Expressions in index notation, and the rewrites on them."""
