"""Runs built kernels and saved models, with no compiler. Kernels need torch and apache-tvm-ffi, and models NumPy."""
