"""Rewrites of a list of stages, in the order that `compiler.fused_stages` runs them."""
