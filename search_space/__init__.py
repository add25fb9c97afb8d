"""Operator specs, hardware, and the knobs that a search enumerates. Needs neither TVM nor torch."""
