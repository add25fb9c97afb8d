"""Finds the operators of a model, and tunes them."""
