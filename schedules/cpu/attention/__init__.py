"""Attention with an online softmax: each block of keys updates a query's largest score, the sum of its
weights, and its weighted values."""
