"""What follows from a fit: standard errors, intervals, posteriors and simulation."""
