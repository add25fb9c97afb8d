"""Reads quantised models from GGUF, GPTQ, AWQ and compressed-tensors files, and writes Tilewright's own format."""
