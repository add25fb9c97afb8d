"""Kernels with a sparse operand. They are emitted as TIR, since their loops end where the data says."""
