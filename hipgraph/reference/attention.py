"""Attention and its gradients, one head and one block of queries at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hipgraph.ops import DiagonalAlignment, Sdpa, SdpaBackward
from hipgraph.plugin import NodeInfo
from hipgraph.reference.blocks import blocks
from hipgraph.reference.dropout import kept
from hipgraph.reference.numbers import Array, Ports, operands, total
from hipgraph.reference.sequences import Sequences


class Tile(NamedTuple):
    """Some queries of one head, against all the keys of their batch entry."""

    b: int
    h: int
    queries: slice
    keys: slice

    def of(self, array: Array) -> Array:
        """A view of this part of an array that broadcasts to the scores."""
        array = array[(None,) * (4 - array.ndim)]
        plane: Array = array[self.b % array.shape[0], self.h % array.shape[1]]
        return plane[self.queries if len(plane) > 1 else slice(None), self.keys]

    @property
    def coordinates(self) -> tuple[Array, Array]:
        return np.arange(self.queries.start, self.queries.stop)[:, None], np.arange(self.keys.stop)


class Scores:
    """What the two directions share: lengths, logits and dropout."""

    def __init__(self, op: Sdpa | SdpaBackward, node: NodeInfo, inputs: Ports) -> None:
        self.op, self.node, self.inputs, self.storage = op, node, inputs, Sequences(node, inputs)
        batch, self.heads, queries, _ = inputs["q"].shape
        keys = self.storage.key_count(op.max_seq_len_kv if isinstance(op, Sdpa) else None)
        self.len_q = [self.storage.length(b, "seq_len_q", "q", queries) for b in range(batch)]
        self.len_kv = [self.storage.length(b, "seq_len_kv", "kv", keys) for b in range(batch)]
        self.scale = self.scalar("scale", op.attn_scale_value)
        self.dropout_scale = self.scalar("dropout_scale", 1 / (1 - (op.dropout_probability or 0)))

    def scalar(self, port: str, default: float | None) -> Array:
        return operands(self.node, np.asarray(self.inputs.get(port, default)))[0].reshape(())

    def tiles(self, *ports: str) -> Iterator[tuple[Tile, list[Array]]]:
        """Each tile with its k and v, then its rows of `ports`. Nothing beyond a length is ever read."""
        for b, (len_q, len_kv) in enumerate(zip(self.len_q, self.len_kv, strict=True)):
            if not (len_q and len_kv):
                continue
            shared = [self.storage.read(port, b, len_kv) for port in "kv"]
            own = [self.storage.read(port, b, len_q) for port in ports]
            for h in range(self.heads):
                for (cut,) in blocks([len_q], cost=len_kv):
                    tile = Tile(b, h, slice(*cut.indices(len_q)), slice(len_kv))
                    yield tile, [x[h * len(x) // self.heads] for x in shared] + [x[h, cut] for x in own]

    def logits(self, tile: Tile, q: Array, k: Array) -> Array:
        op, (i, j) = self.op, tile.coordinates
        logits: Array = q @ k.T
        logits *= self.scale
        if "attn_mask" in self.inputs:
            logits += operands(self.node, tile.of(self.inputs["attn_mask"]))[0]
        if op.alibi_mask:
            logits += (j - i).astype(logits.dtype) * _alibi_slope(tile.h, self.heads)
        if op.diagonal_alignment is DiagonalAlignment.BOTTOM_RIGHT:
            i = i + self.len_kv[tile.b] - self.len_q[tile.b]
        longest = len(k) + self.len_q[tile.b]  # a bound near 2^63 would overflow
        if op.right_bound is not None:
            np.copyto(logits, -np.inf, where=j > i + min(op.right_bound, longest))
        if op.left_bound is not None:
            np.copyto(logits, -np.inf, where=j < i - min(op.left_bound, longest))
        return logits

    def keep(self, tile: Tile) -> Array:
        if not self.op.dropout_probability:
            return np.array(True)
        seed, offset = (int(self.inputs[port].item()) for port in ("seed", "offset"))
        return kept(self.op.dropout_probability, seed, offset, tile.b, tile.h, *tile.coordinates)

    def dropout_factor(self, tile: Tile) -> Array:
        (mask,) = operands(self.node, tile.of(self.inputs.get("dropout_mask", np.ones(()))))
        return np.asarray(self.keep(tile) * mask * self.dropout_scale)


def _alibi_slope(h: int, heads: int) -> float:
    n = 1 << (heads.bit_length() - 1)
    return float(2 ** (-8 * (h + 1 if h < n else h - n + 0.5) / n))


def sdpa(op: Sdpa, node: NodeInfo, inputs: Ports) -> Ports:
    scores = Scores(op, node, inputs)
    o = np.zeros(node.outputs["o"].dim, node.compute_data_type.numpy)
    # Each row starts with only its sink. Having none is the same as having one of -inf.
    top = np.full((*o.shape[:3], 1), operands(node, np.asarray(inputs.get("sink_token", -np.inf)))[0])
    sum_exp = (top != -np.inf).astype(o.dtype)
    for tile, (k, v, q) in scores.tiles("q"):
        rows, logits = tile[:3], scores.logits(tile, q, k)
        sink, best = top[rows], logits.max(1, keepdims=True)
        shift = np.maximum(best, sink)
        shift[shift == -np.inf] = 0
        weights = np.exp(logits - shift)
        sum_exp[rows] = total(weights, (1,)) + np.exp(sink - shift)
        top[rows] = np.maximum(best, sink)
        weights *= scores.dropout_factor(tile)
        o[rows] = np.where(best == -np.inf, 0, weights @ v / sum_exp[rows])
    padded = {"o": o, "stats": top + np.log(sum_exp), "max": top, "sum_exp": sum_exp}
    results = {port: scores.storage.stored(port, padded[port], scores.len_q) for port in padded.keys() & node.outputs}
    if dump := node.outputs.get("rng_dump"):
        results["rng_dump"] = np.empty(dump.dim, bool)
        for b, h in np.ndindex(dump.dim[:2]):
            results["rng_dump"][b, h] = scores.keep(Tile(b, h, slice(0, dump.dim[2]), slice(dump.dim[3])))
    return results


def sdpa_backward(op: SdpaBackward, node: NodeInfo, inputs: Ports) -> Ports:
    scores = Scores(op, node, inputs)
    sums = {port: np.zeros(tensor.dim, node.compute_data_type.numpy) for port, tensor in node.outputs.items()}
    rescale = scores.dropout_scale * scores.scalar("dropout_scale_inv", 1) if "dropout_scale_inv" in inputs else 1
    for tile, (k, v, q, o, do, stats) in scores.tiles("q", "o", "do", "stats"):
        logits, factor = scores.logits(tile, q, k), scores.dropout_factor(tile)
        p = np.where((logits == -np.inf) | (stats == -np.inf), 0, np.exp(logits - stats))
        ds = p * (do @ v.T * factor - total(do * o, (1,)) * rescale)
        sums["dq"][tile[:3]] = ds @ k * scores.scale
        for port, gradient in ("dk", ds.T @ q * scores.scale), ("dv", (p * factor).T @ do):
            sums[port][tile.b, tile.h * sums[port].shape[1] // scores.heads, tile.keys] += gradient
        if "dbias" in sums:
            dbias = tile.of(sums["dbias"])
            dbias += total(ds, tuple(axis for axis, d in enumerate(dbias.shape) if d == 1))
    return {
        port: scores.storage.stored(port, padded, scores.len_q if port == "dq" else scores.len_kv)
        for port, padded in sums.items()
    }
