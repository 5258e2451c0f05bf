"""Convolution and matrix multiplication, through BLAS."""

import math
from types import EllipsisType

import numpy as np

from hipgraph.ops import ConvMode, ConvolutionFwd, Matmul
from hipgraph.plugin import NodeInfo
from hipgraph.reference.blocks import blocks
from hipgraph.reference.numbers import Array, Ports, operands
from hipgraph.reference.windows import windows


def convolution(op: ConvolutionFwd, node: NodeInfo, inputs: Ports) -> Ports:
    """Each group's filters times its patches, which are laid out as columns a block at a time."""
    x, w = operands(node, inputs["x"], inputs["w"])
    batch, filters, *plane = node.outputs["y"].dim
    spatial = tuple(range(2, x.ndim))
    if op.conv_mode is ConvMode.CONVOLUTION:
        w = np.flip(w, spatial)
    groups, depth = x.shape[1] // w.shape[1], math.prod(w.shape[1:])
    rows = w.reshape(groups, filters // groups, depth)
    patches = windows(x, plane, w.shape[2:], op.stride, op.pre_padding, op.dilation)
    patches = np.moveaxis(patches, spatial, range(-len(plane), 0))  # [N, C, *window, *plane]

    def convolve(piece: Array) -> Array:
        product = _product(rows, piece.reshape(len(piece), groups, depth, -1))
        return product.reshape(len(piece), filters, *piece.shape[-len(plane) :])

    boxes = blocks((batch, *plane), cost=groups * depth)
    if len(boxes) == 1:
        return {"y": convolve(patches)}
    y = np.empty((batch, filters, *plane), x.dtype)
    for images, *region in boxes:
        box: tuple[slice | EllipsisType, ...] = (images, ..., *region)
        y[box] = convolve(patches[box])
    return {"y": y}


def matmul(op: Matmul, node: NodeInfo, inputs: Ports) -> Ports:
    a, b = operands(node, inputs["a"], inputs["b"])
    *batch, rows, columns = node.outputs["c"].dim
    # Batch 2 against 6 reads 0, 0, 0, 1, 1, 1. As [2, 1] against [2, 3], that is ordinary broadcasting.
    shared = [min(pair) for pair in zip(a.shape[:-2], b.shape[:-2], strict=True)]

    def split(x: Array) -> Array:
        pairs = ((outer, d // outer) for outer, d in zip(shared, x.shape, strict=False))
        return x.reshape(*(d for pair in pairs for d in pair), *x.shape[-2:])

    return {"c": _product(split(a), split(b)).reshape(*batch, rows, columns)}


def _product(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.asarray(_dense(a) @ _dense(b))
    # BLAS has no integers, but doubles are exact while no partial sum can pass 2^53.
    if _magnitude(a) * _magnitude(b) * a.shape[-1] <= 2**53:
        return _product(a.astype(np.float64), b.astype(np.float64)).astype(np.int64).astype(a.dtype)
    return np.asarray(a @ b)


def _dense(x: Array) -> Array:
    """`x` in a layout that BLAS takes."""
    return x if x.mT.flags.c_contiguous else np.ascontiguousarray(x)


def _magnitude(x: Array) -> int:
    return max(int(x.max()), -int(x.min()))
