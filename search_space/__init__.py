"""This package describes operators, hardware, and the knobs that a search enumerates.

It needs neither TVM nor torch.
"""
