"""Attention with an online softmax.

Each block of keys updates a query's largest score, the sum of its weights, and its weighted values. What was summed
under a smaller largest score is rescaled as that grows, so no row of scores is ever stored whole.
"""
