"""Tensors, nodes, types, layouts and validation. This layer knows no particular op."""
