"""The window kernel: 16-bit convolution on NVIDIA's tensor cores, from a patch of the image that is loaded once.

An implicit matrix product loads the image again for each tap. Here a group copies the pixels under its tile into
shared memory, and a tap is only an offset into them. Triton cannot slice shared memory, so this is CUDA C++.
"""
