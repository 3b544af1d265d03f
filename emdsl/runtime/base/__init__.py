"""What every layer shares: the description of a model, errors, threads and small files."""
