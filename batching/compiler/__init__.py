"""Compiles a function of one example to a kernel that has an example in each SIMD lane."""
