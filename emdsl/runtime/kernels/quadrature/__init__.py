"""Numerical integration over a latent that no exact rule removes."""
