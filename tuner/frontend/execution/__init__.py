"""Runs a partitioned graph: finds each step's kernel, packs the weights, and assembles the calls."""
