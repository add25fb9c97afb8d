"""Sparse tensors on the torch side: reading and validating them, packing them, and making results."""
