"""The text of a model, parsed and checked."""
