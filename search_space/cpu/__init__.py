"""This package has the search spaces for CPUs."""
