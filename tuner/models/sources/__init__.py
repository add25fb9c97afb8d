"""What comes with a Hugging Face model besides its weights: its files, its tokenizer and its sentence modules."""
