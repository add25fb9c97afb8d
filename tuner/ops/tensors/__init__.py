"""Each dense family on torch tensors: test cases, their references, and torch's baseline."""
