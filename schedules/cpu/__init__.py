"""This package has the schedules and micro-kernels for CPUs."""
