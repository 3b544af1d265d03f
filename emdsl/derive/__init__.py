"""From a checked model to its E-step, its Q and its updates."""
