"""Low-bit and int8 modules, the flow that swaps them into a model, and their checkpoints."""
