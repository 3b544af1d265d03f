"""Points to climb from: fresh starts, and moves from the best fit so far."""
