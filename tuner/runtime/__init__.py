"""Running built kernels. Needs torch and apache-tvm-ffi, and no compiler."""
