"""Design matrices, built from a formula and the columns of a table."""
