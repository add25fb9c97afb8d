"""Whole models: where they come from, how they are tuned, and how they are saved."""
