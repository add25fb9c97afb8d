"""From records to loaded kernels and bundles."""
