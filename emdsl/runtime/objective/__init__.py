"""The objective as a function of the parameters: constraints, passes over the data, updates and curvature."""
