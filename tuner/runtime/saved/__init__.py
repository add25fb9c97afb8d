"""Saved models: their folders, and serving them. Only torch's tensors, or a step that needs torch, import torch."""
