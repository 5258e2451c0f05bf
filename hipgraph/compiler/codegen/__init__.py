"""From a fused stage to the source of a kernel in a C-like language."""
