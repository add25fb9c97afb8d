"""A model's graph, the passes that rewrite it, and its lowering to a plan."""
