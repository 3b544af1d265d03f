"""From a checked model to the terms of log p(x, y, θ)."""
