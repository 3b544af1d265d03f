"""Data files, read into tables."""
