"""Derivations and fits, written up for people."""
