"""Turns records into loaded kernels and bundles."""
