"""This package copies constants into the layouts that kernels read."""
