"""Packs a graph's weights for their kernels, and notices when the model's own weights change."""
