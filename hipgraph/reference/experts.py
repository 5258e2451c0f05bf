"""The grouped matrix products of a mixture of experts."""

import itertools

import numpy as np

from hipgraph.ops import MoeGroupedMatmul, MoeGroupedMatmulBwd, MoeGroupedMatmulMode
from hipgraph.plugin import NodeInfo
from hipgraph.reference.contraction import product
from hipgraph.reference.numbers import Array, Ports, operands


def _groups(offsets: Array, rows: int) -> list[slice]:
    starts = np.maximum.accumulate(np.clip(offsets.astype(np.int64).ravel(), 0, rows))
    return list(itertools.starmap(slice, itertools.pairwise([*starts, rows])))


def grouped_matmul(op: MoeGroupedMatmul, node: NodeInfo, inputs: Ports) -> Ports:
    token, weight = operands(node, inputs["token"][0], inputs["weight"])
    _, count, width = node.outputs["output"].dim
    groups, rows = _groups(inputs["first_token_offset"], count), np.arange(count)
    index, ks = (inputs.get(port, rows).astype(np.int64).ravel() for port in ("token_index", "token_ks"))
    source = index if op.mode is MoeGroupedMatmulMode.GATHER else rows
    has_token = (source >= 0) & (source < len(token))
    results = np.zeros((count + 1, width), token.dtype)
    for group, cut in enumerate(groups):
        if (members := rows[cut][has_token[cut]]).size:
            results[members] = product(token[source[members]], weight[group % len(weight)])
    if op.mode is not MoeGroupedMatmulMode.SCATTER:
        return {"output": results[None, :count]}
    target = np.clip(index, -1, count) * op.top_k + ks
    writes = (rows >= groups[0].start) & (ks >= 0) & (ks < op.top_k) & (target >= 0) & (target < count)
    last = np.full(count, -1)  # picks the spare row of zeros
    np.maximum.at(last, target[writes], rows[writes])
    return {"output": results[None, last]}


def weight_gradient(op: MoeGroupedMatmulBwd, node: NodeInfo, inputs: Ports) -> Ports:
    token, doutput = operands(node, inputs["token"][0], inputs["doutput"][0])
    groups = _groups(inputs["first_token_offset"], len(token))
    return {"dweight": np.stack([product(token[cut].T, doutput[cut]) for cut in groups])}
