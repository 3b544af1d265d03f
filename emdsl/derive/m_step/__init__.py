"""From Q to the update of each parameter."""
