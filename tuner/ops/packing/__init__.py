"""Copies constants into the layouts that kernels read."""
