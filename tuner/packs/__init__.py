"""A pack holds candidates that are ranked and generated on one machine, and measured on another that has no TVM."""
