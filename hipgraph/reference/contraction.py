"""Convolution and matrix multiplication, through BLAS."""

import math
from types import EllipsisType

import numpy as np

from hipgraph.ops import ConvMode, ConvolutionBwd, ConvolutionFwd, ConvolutionWrw, Matmul
from hipgraph.plugin import NodeInfo
from hipgraph.reference.blocks import blocks
from hipgraph.reference.numbers import Array, Ports, operands
from hipgraph.reference.windows import overlaid, windows


def convolution(op: ConvolutionFwd, node: NodeInfo, inputs: Ports) -> Ports:
    """Each group's filters times its patches, which are laid out as columns a block at a time."""
    x, w = operands(node, inputs["x"], inputs["w"])
    batch, filters, *plane = node.outputs["y"].dim
    spatial = tuple(range(2, x.ndim))
    groups, depth = x.shape[1] // w.shape[1], math.prod(w.shape[1:])
    rows = _oriented(op, w).reshape(groups, filters // groups, depth)
    patches = windows(x, plane, w.shape[2:], op.stride, op.pre_padding, op.dilation)
    patches = np.moveaxis(patches, spatial, range(-len(plane), 0))  # [N, C, *window, *plane]

    def convolve(piece: Array) -> Array:
        sums = product(rows, piece.reshape(len(piece), groups, depth, -1))
        return sums.reshape(len(piece), filters, *piece.shape[-len(plane) :])

    boxes = blocks((batch, *plane), cost=groups * depth)
    if len(boxes) == 1:
        return {"y": convolve(patches)}
    y = np.empty((batch, filters, *plane), x.dtype)
    for images, *region in boxes:
        box: tuple[slice | EllipsisType, ...] = (images, ..., *region)
        y[box] = convolve(patches[box])
    return {"y": y}


def data_gradient(op: ConvolutionBwd, node: NodeInfo, inputs: Ports) -> Ports:
    """Each tap of the filters sends dy back to the pixels that it read."""
    dy, w = operands(node, inputs["dy"], inputs["w"])
    dim = node.outputs["dx"].dim
    groups = dim[1] // w.shape[1]
    taps = _oriented(op, w).reshape(groups, len(w) // groups, w.shape[1], -1).transpose(3, 0, 2, 1)
    columns = _dense(dy.reshape(len(dy), groups, len(w) // groups, -1))
    cells = (product(tap, columns).reshape(*dim[:2], *dy.shape[2:]) for tap in taps)
    return {"dx": overlaid(cells, dim, w.shape[2:], op.stride, op.pre_padding, op.dilation)}


def weight_gradient(op: ConvolutionWrw, node: NodeInfo, inputs: Ports) -> Ports:
    """Each group's dy times its patches, summed over blocks of pixels."""
    x, dy = operands(node, inputs["x"], inputs["dy"])
    dim = node.outputs["dw"].dim
    groups, depth = x.shape[1] // dim[1], math.prod(dim[1:])
    patches = windows(x, dy.shape[2:], dim[2:], op.stride, op.pre_padding, op.dilation)
    patches, dy = np.moveaxis(patches, 1, x.ndim - 1), np.moveaxis(dy, 1, -1)  # pixels first
    dw = np.zeros((groups, dim[0] // groups, depth), x.dtype)
    for box in blocks(dy.shape[:-1], cost=groups * depth):
        rows = dy[box].reshape(-1, *dw.shape[:2]).transpose(1, 2, 0)
        dw += product(rows, patches[box].reshape(-1, groups, depth).swapaxes(0, 1))
    return {"dw": _oriented(op, dw.reshape(dim))}


def _oriented(op: ConvolutionFwd | ConvolutionBwd | ConvolutionWrw, w: Array) -> Array:
    return np.flip(w, tuple(range(2, w.ndim))) if op.conv_mode is ConvMode.CONVOLUTION else w


def matmul(op: Matmul, node: NodeInfo, inputs: Ports) -> Ports:
    a, b = operands(node, inputs["a"], inputs["b"])
    *batch, rows, columns = node.outputs["c"].dim
    # Batch 2 against 6 reads 0, 0, 0, 1, 1, 1. As [2, 1] against [2, 3], that is ordinary broadcasting.
    shared = [min(pair) for pair in zip(a.shape[:-2], b.shape[:-2], strict=True)]

    def split(x: Array) -> Array:
        pairs = ((outer, d // outer) for outer, d in zip(shared, x.shape, strict=False))
        return x.reshape(*(d for pair in pairs for d in pair), *x.shape[-2:])

    return {"c": product(split(a), split(b)).reshape(*batch, rows, columns)}


def product(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.asarray(_dense(a) @ _dense(b))
    # BLAS has no integers, but doubles are exact while no partial sum can pass 2^53.
    if _magnitude(a) * _magnitude(b) * a.shape[-1] <= 2**53:
        return product(a.astype(np.float64), b.astype(np.float64)).astype(np.int64).astype(a.dtype)
    return np.asarray(a @ b)


def _dense(x: Array) -> Array:
    """`x` in a layout that BLAS takes."""
    return x if x.mT.flags.c_contiguous else np.ascontiguousarray(x)


def _magnitude(x: Array) -> int:
    return max(int(x.max(initial=0)), -int(x.min(initial=0)))
