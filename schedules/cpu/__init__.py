"""Schedules and micro-kernels for CPUs."""
