"""The numerical routines that generated code calls."""
