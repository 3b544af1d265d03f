"""The factorised q: a product over blocks of latents, each of a family that an exact rule knows."""
