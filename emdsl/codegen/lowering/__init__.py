"""From expressions in index notation to array operations."""
