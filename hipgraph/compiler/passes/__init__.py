"""Rewrites of a list of stages, in the order that `compiler.kernels_for` runs them."""
