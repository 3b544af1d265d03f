"""Data-only features of a block, stored so that a pass is a few matrix products."""
