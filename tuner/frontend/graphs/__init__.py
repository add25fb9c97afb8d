"""From a model's ATen graph to layers and fused groups, and from those to one callable."""
