"""Python functions as graphs of operations: their names, comments and printing."""
