"""Integer inputs whose elements must agree with each other, or with those of another input."""

import math

import numpy as np

from hipgraph import ops
from hipgraph.plugin import NodeInfo
from hipgraph.reference.numbers import Array

_KEY_SIDE = ("k", "v", "dk", "dv")


def draw_structured(node: NodeInfo, port: str, seed: int) -> Array | None:
    """The values for a port, or None if any in its range will do. Ports that must agree get equal random numbers."""
    rng, count = np.random.default_rng(seed), math.prod(node.inputs[port].dim)
    match node.op, port:
        case _, "seq_len_q" | "seq_len_kv":
            return _lengths(node, port == "seq_len_kv", rng)
        case _, _ if port.endswith("_ragged_offset"):
            return _ragged_offsets(node, port.removesuffix("_ragged_offset"), rng)
        case _, "first_token_offset":
            rows = (node.outputs.get("output") or node.inputs["token"]).dim[1]
            return np.sort([0, *rng.integers(0, rows, count - 1, endpoint=True)])
        case ops.MoeGroupedMatmul(mode=ops.MoeGroupedMatmulMode.SCATTER, top_k=top_k), "token_index" | "token_ks":
            return np.divmod(rng.permutation(count), top_k)[port == "token_ks"]
        case ops.ResampleBwd(index_mode=ops.IndexMode.FLAT) as op, "index":
            return _cells_in_own_windows(op, node.inputs[port].dim, node.outputs["dx"].dim[2:], rng)
    return None


def _lengths(node: NodeInfo, of_keys: bool, rng: np.random.Generator) -> Array:
    """The first is the longest allowed."""
    batch, limit = node.inputs["q"].dim[0], node.inputs["k" if of_keys else "q"].dim[2]
    if of_keys and isinstance(node.op, ops.Sdpa):
        limit = node.op.max_seq_len_kv or limit
    return np.array([limit, *np.ceil(limit * (1 - rng.random(batch - 1))).astype(int)])


def _ragged_offsets(node: NodeInfo, port: str, rng: np.random.Generator) -> Array:
    """Packed end to end if whole tokens can be, and otherwise each batch entry in its padded place."""
    tensor = {**node.inputs, **node.outputs}[port]
    entry, multiplier = math.prod(tensor.dim[1:]), tensor.ragged_offset_multiplier
    token = entry // tensor.dim[2]
    if tensor.stride[2] == token and token % multiplier == 0:
        return np.cumsum([0, *_lengths(node, port in _KEY_SIDE, rng) * (token // multiplier)])
    return np.arange(tensor.dim[0] + 1) * -(-entry // multiplier)


def _cells_in_own_windows(
    op: ops.ResampleBwd, dim: tuple[int, ...], plane: tuple[int, ...], rng: np.random.Generator
) -> Array:
    axes = zip(np.indices(dim, sparse=True)[2:], op.stride, op.pre_padding, op.window, strict=True)
    places = [output * stride - pre + rng.integers(0, window, dim) for output, stride, pre, window in axes]
    return np.asarray(np.ravel_multi_index(places, plane, mode="clip"))
