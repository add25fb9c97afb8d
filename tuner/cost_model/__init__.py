"""What measurements have taught: features, the shipped prior, and the models that a database and a search add."""
