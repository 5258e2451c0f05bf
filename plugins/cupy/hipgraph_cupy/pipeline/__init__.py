"""Pipelined kernels for Hopper, in CUDA C++: matrix products, and attention's forward pass.

A group stays on its multiprocessor and takes tile after tile. One warpgroup only copies operands into shared memory,
while two others multiply them, so that neither a load nor an epilogue leaves the tensor cores idle.
"""
