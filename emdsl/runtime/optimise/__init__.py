"""Finding the maximum: starts, the search, acceleration, convergence and diagnosis."""
