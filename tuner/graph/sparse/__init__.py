"""Sparse tensors and the operators on them, as values and nodes of a graph."""
