"""The spaces of contractions. Dense and low-bit ones share their blocking, and differ in their micro-kernels."""
