"""This package reads a Hugging Face model: its files, its float weights, its tokenizer and its sentence modules."""
