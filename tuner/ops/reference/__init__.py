"""This package computes, in torch, the results that kernels are checked against, with bounds on their errors."""
