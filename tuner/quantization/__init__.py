"""Quantised models: their modules, the flow that makes them from float models, and their checkpoints.

A `Recipe` says how to quantise. `flow` follows it in four steps: observe what the layers read, fit new layers, swap
them in, and widen some again until the error is within the budget.
A `QuantizationMethod` does what differs between formats.
"""
