"""One joint normal distribution over many latents, with a sparse precision."""
