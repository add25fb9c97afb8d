"""Rewrites a program in the IR, and plans it as loop nests and contractions."""
