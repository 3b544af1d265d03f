"""The `joint normal` rule, for continuous latents that no other rule can separate."""
