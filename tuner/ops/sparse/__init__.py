"""This package handles sparse tensors in torch: it reads and validates them, packs them, and makes results."""
