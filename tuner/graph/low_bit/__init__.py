"""Low-bit linear layers and embeddings as nodes of a graph."""
