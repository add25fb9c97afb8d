"""Text for saved models, with no torch: the tokenizer, and `encode` and `predict`."""
