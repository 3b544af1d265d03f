"""The rules that integrate latents out, and the order in which they apply."""
