"""Turns a graph that the passes have rewritten into a plan: it finds each step's kernel, and lays out its memory."""
