"""Turns a call of a torch model into a graph."""
