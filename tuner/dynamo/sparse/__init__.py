"""Models with sparse tensors, which torch.compile refuses. They are traced by torch.export."""
