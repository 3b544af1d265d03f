"""From a derivation to a standalone Python module."""
