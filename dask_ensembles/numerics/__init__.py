"""Kernel primitives: compilation, intrinsics, buffers, keyed random numbers and order-independent sums."""
