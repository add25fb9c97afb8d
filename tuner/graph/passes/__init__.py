"""Passes over a model's ATen graph: canonicalisation, pattern matching, layout propagation and fusion."""
