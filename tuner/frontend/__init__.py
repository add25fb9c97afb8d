"""torch modules that run on tuned kernels."""
