"""Smoothing of finite and normal Markov chains."""
