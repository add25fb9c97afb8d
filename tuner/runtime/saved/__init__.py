"""The parts of a saved model: its manifest, its weights, its entry points and their state.

torch is imported only for a caller who passes its tensors, or for a step that has no kernel.
"""
