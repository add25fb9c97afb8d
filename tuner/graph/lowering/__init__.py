"""Finds a kernel for each step of a graph, and writes the plan that runs them."""
