"""Contractions on a CPU: one driver, a dense and a low-bit micro-kernel, and a tile for each kind of instruction."""
