"""What the runtime is told of a model, besides its functions."""
