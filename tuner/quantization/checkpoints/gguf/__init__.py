"""Reads GGUF files as llama.cpp does."""
