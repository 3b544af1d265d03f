"""Data in parts: on disk where they need more than the memory allowed, or on the workers of a Dask cluster."""
