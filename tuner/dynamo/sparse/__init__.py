"""Serves models with sparse tensors, which Dynamo refuses, on graphs that are captured ahead of time."""
