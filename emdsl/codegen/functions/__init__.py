"""A fitter's functions: those of a pass, the queries, simulation and prediction."""
