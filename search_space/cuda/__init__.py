"""This package has the search spaces for NVIDIA GPUs."""
