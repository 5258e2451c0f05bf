"""The rules of scaled dot-product attention, forward and backward."""

import math
from dataclasses import dataclass, replace
from typing import Self

from hipgraph.errors import InvalidGraphError
from hipgraph.graph import layout
from hipgraph.graph.choice import Choice
from hipgraph.graph.data_type import DataType
from hipgraph.graph.layout import Dims, Shape
from hipgraph.graph.node import Node, Op, common_type, not_set, type_of
from hipgraph.graph.tensor import Tensor
from hipgraph.ops.rules import check_dims, check_integer, check_scalar, check_together


class DiagonalAlignment(Choice):
    TOP_LEFT = 0
    BOTTOM_RIGHT = 1


class AttentionImplementation(Choice):
    AUTO = 0
    COMPOSITE = 1
    UNIFIED = 2


_LENGTHS, _PAGES = ("seq_len_q", "seq_len_kv"), ("page_table_k", "page_table_v")
_COMMON = ("attn_mask", "scale", *_LENGTHS, "seed", "offset", "dropout_mask", "dropout_scale")
_ROW_RESULTS = ("stats", "max", "sum_exp")
# hipDNN carries these along, and defines no arithmetic for them.
_UNKNOWN_INPUTS = ("block_mask", "descale_q", "descale_k", "descale_v", "descale_s", "scale_s", "scale_o")
_UNKNOWN_OUTPUTS = ("amax_s", "amax_o")


@dataclass(frozen=True)
class Attention(Op):
    """When settled, the bounds and the alignment hold the whole mask, and the two causal flags are false."""

    ragged_ports = ("q", "k", "v", "o", "do", "dq", "dk", "dv", *_ROW_RESULTS)

    alibi_mask: bool = False
    padding_mask: bool = False
    causal_mask: bool = False
    causal_mask_bottom_right: bool = False
    dropout_probability: float | None = None
    attn_scale_value: float | None = None
    left_bound: int | None = None
    right_bound: int | None = None
    diagonal_alignment: DiagonalAlignment = DiagonalAlignment.TOP_LEFT

    @property
    def real_valued(self) -> bool:
        return True

    def settled(self, node: Node) -> Self:
        left, right = (None if bound == -1 else bound for bound in (self.left_bound, self.right_bound))
        is_causal = self.causal_mask or self.causal_mask_bottom_right
        scale = self.attn_scale_value
        return replace(
            self,
            causal_mask=False,
            causal_mask_bottom_right=False,
            dropout_probability=self.dropout_probability or None,
            attn_scale_value=1 / math.sqrt(node.inputs["q"].dim[-1]) if scale is None else scale,
            left_bound=left,
            right_bound=0 if is_causal else right,
            diagonal_alignment=DiagonalAlignment.BOTTOM_RIGHT
            if self.causal_mask_bottom_right
            else self.diagonal_alignment,
        )

    def key_count(self, node: Node) -> int:
        return node.inputs["k"].dim[2]

    def checked_dims(self, node: Node) -> tuple[Dims, Dims]:
        """The dims of the output and of the scores."""
        given = node.inputs
        batch, heads, queries, depth = check_dims("q", given["q"], "B", "H", "Sq", "D")
        for port, table in zip("kv", _PAGES, strict=True):
            first = "blocks" if table in given else batch
            own_heads = check_dims(port, given[port], first, f"H{port}", "Skv", depth if port == "k" else "Dv")[1]
            if heads % own_heads:
                raise InvalidGraphError(f"the {own_heads} heads of {port} {given[port].dim} do not divide q's {heads}")
            if table in given:
                check_dims(table, given[table], batch, 1, "pages", 1)
        scores = (batch, heads, queries, self.key_count(node))
        for port, table in zip("kv", _PAGES, strict=True):
            held = given[port].dim[2] * (given[table].dim[2] if table in given else 1)
            if held < scores[3] or (held > scores[3] and given.keys().isdisjoint(_PAGES)):
                raise InvalidGraphError(f"there are {scores[3]} keys, but {port} {given[port].dim} holds {held}")
        for port, tensor in {**given, **node.outputs}.items():
            if tensor.ragged_offset:
                check_dims(f"the ragged offset of {port}", tensor.ragged_offset, batch + 1, 1, 1, 1)
        self._check_masks(node, scores)
        self._check_dropout(node, scores)
        if "scale" in given:
            check_scalar("scale", given["scale"])
        return (batch, heads, queries, given["v"].dim[3]), scores

    def _check_masks(self, node: Node, scores: Dims) -> None:
        if self.causal_mask and self.causal_mask_bottom_right:
            raise InvalidGraphError("causal_mask and causal_mask_bottom_right exclude each other")
        if min(self.left_bound or 0, self.right_bound or 0) < -1:
            raise InvalidGraphError(f"bounds must be at least -1, got {self.left_bound} and {self.right_bound}")
        settled = self.settled(node)
        if self.alibi_mask and (
            settled.right_bound != 0 or settled.diagonal_alignment is not DiagonalAlignment.TOP_LEFT
        ):
            raise InvalidGraphError("alibi_mask needs a causal mask that is aligned top left")
        check_together(node, *_LENGTHS)
        if _LENGTHS[0] in node.inputs:
            for port in _LENGTHS:
                check_dims(port, node.inputs[port], scores[0], 1, 1, 1)
        elif self.padding_mask or not node.inputs.keys().isdisjoint(_PAGES):
            raise not_set("a padding mask or a page table needs seq_len_q and seq_len_kv")
        if bias := node.inputs.get("attn_mask"):
            _check_broadcast("the bias", bias.dim, scores)

    def _check_dropout(self, node: Node, scores: Dims) -> None:
        given, probability = node.inputs, self.dropout_probability or 0
        if not 0 <= probability < 1:
            raise InvalidGraphError(f"dropout_probability must be at least 0 and below 1, got {probability}")
        if probability and ("seed" not in given or "offset" not in given):
            raise not_set("dropout_probability needs seed and offset")
        if probability and "dropout_mask" in given:
            raise InvalidGraphError("dropout_probability and dropout_mask exclude each other")
        if "dropout_mask" in given:
            _check_broadcast("dropout_mask", given["dropout_mask"].dim, scores)
        for port in given.keys() & {"seed", "offset", "dropout_scale", "dropout_scale_inv"}:
            if max(given[port].dim) > 1:
                raise InvalidGraphError(f"{port} must have one element, got dims {given[port].dim}")

    def operands(self, node: Node) -> list[Tensor]:
        return [node.inputs[port] for port in "qkv"]

    def fixed_types(self, node: Node) -> dict[str, DataType]:
        for port, tensor in {**node.inputs, **node.outputs}.items():
            if port in (*_LENGTHS, *_PAGES, "seed", "offset"):
                check_integer(port, tensor)
            if tensor.ragged_offset:
                check_integer(f"the ragged offset of {port}", tensor.ragged_offset)
        if "attn_mask" in node.inputs and type_of(node.inputs["attn_mask"]) is DataType.BOOLEAN:
            raise InvalidGraphError("the bias is added to the scores, so it cannot be boolean; use 0 and -inf")
        source = common_type(self.operands(node))
        return dict.fromkeys(_ROW_RESULTS, source.widened if source.is_float else DataType.FLOAT)

    def obstacle(self, node: Node) -> str | None:
        if (self.causal_mask or self.causal_mask_bottom_right) and (self.right_bound or 0) > 0:
            return f"the meaning of a causal mask with right_bound={self.right_bound} is not known"
        tensors = {**node.inputs, **node.outputs}
        for port, tensor in tensors.items():
            if port in (*_UNKNOWN_INPUTS, *_UNKNOWN_OUTPUTS):
                return f"the meaning of {port} is not known"
            if tensor.ragged_offset and (tensor.is_virtual or f"page_table_{port}" in tensors):
                return f"{port} is ragged, so it can be neither virtual nor paged"
            if tensor.ragged_offset and not layout.is_dense(tensor.shape):
                return f"{port} is ragged, so its strides {tensor.stride} must be positive and leave no gaps"
        return None


def _check_broadcast(what: str, dim: Dims, scores: Dims) -> None:
    if len(dim) > 4 or any(d not in (1, full) for d, full in zip(dim[::-1], scores[::-1], strict=False)):
        raise InvalidGraphError(f"{what} {dim} does not broadcast to the scores {scores}")


@dataclass(frozen=True)
class Sdpa(Attention):
    method, label = "sdpa", "SdpaFwd"
    inputs = ("q", "k", "v", *_COMMON, *_PAGES, "sink_token", *_UNKNOWN_INPUTS)
    outputs = ("o", *_ROW_RESULTS, "rng_dump", *_UNKNOWN_OUTPUTS)
    optional = (*inputs[3:], *outputs[1:])

    generate_stats: bool | None = None
    max_seq_len_kv: int | None = None  # when settled, the most keys that a call may have if any are paged, else None
    mma_core_mode: DataType | None = None
    implementation: AttentionImplementation = AttentionImplementation.AUTO

    @property
    def kind(self) -> str:
        return "SdpaFwd"

    def key_count(self, node: Node) -> int:
        given, most = node.inputs, self.max_seq_len_kv
        may_shrink = given["k"].graph.is_override_shape_enabled
        if given.keys().isdisjoint(_PAGES):
            keys = given["k"].dim[2]
            if most and (keys > most or (keys < most and not may_shrink)):
                raise InvalidGraphError(f"max_seq_len_kv is {most}, but k has dims {given['k'].dim}")
            return keys
        if most is not None and most < 1:
            raise InvalidGraphError(f"max_seq_len_kv must be positive, got {most}")
        sides = list(zip("kv", _PAGES, strict=True))
        counts = [given[port].dim[2] for port, table in sides if table not in given]
        wide = [given["attn_mask"].dim if "attn_mask" in given else ()]
        wide.append(node.outputs["rng_dump"].declared.dim if "rng_dump" in node.outputs else ())
        counts += [dim[-1] for dim in wide if dim and dim[-1] > 1]
        capacity = min(given[port].dim[2] * given[table].dim[2] for port, table in sides if table in given)
        return min(most, capacity, *counts) if most and may_shrink else most or next(iter(counts), capacity)

    def pinned(self, node: Node) -> Self:
        if node.inputs.keys().isdisjoint(_PAGES):
            return replace(self, max_seq_len_kv=None)
        return replace(self, max_seq_len_kv=self.max_seq_len_kv or self.key_count(node))

    def settled(self, node: Node) -> Self:
        return super().settled(node).pinned(node)

    def shapes(self, node: Node) -> dict[str, Shape]:
        dim, scores = self.checked_dims(node)
        if "sink_token" in node.inputs:
            check_dims("sink_token", node.inputs["sink_token"], 1, dim[1], 1, 1)
        if self.generate_stats and "stats" not in node.outputs:
            raise not_set("generate_stats is true, but there is no stats tensor")
        dims = {"o": dim, "rng_dump": scores}
        for port, tensor in node.outputs.items():
            if port in _ROW_RESULTS:
                dims[port] = dim[:3] if tensor.declared.dim == dim[:3] else (*dim[:3], 1)
        return {
            port: layout.packed(dims.get(port) or t.declared.dim or (1, 1, 1, 1)) for port, t in node.outputs.items()
        }

    def obstacle(self, node: Node) -> str | None:
        if self.implementation is not AttentionImplementation.AUTO:
            return f"the meaning of implementation={self.implementation} is not known"
        if self.mma_core_mode not in (None, DataType.FLOAT, DataType.HALF, DataType.BFLOAT16):
            return f"the meaning of mma_core_mode={self.mma_core_mode} is not known"
        return super().obstacle(node)


@dataclass(frozen=True)
class SdpaBackward(Attention):
    method, label = "sdpa_backward", "SdpaBwd"
    inputs = ("q", "k", "v", "o", "do", "stats", *_COMMON, "dropout_scale_inv")
    outputs, optional = ("dq", "dk", "dv", "dbias"), (*_COMMON, "dropout_scale_inv", "dbias")

    @property
    def kind(self) -> str:
        return "SdpaBwd"

    def shapes(self, node: Node) -> dict[str, Shape]:
        dim, given = self.checked_dims(node)[0], node.inputs
        for port in ("o", "do"):
            check_dims(port, given[port], *dim)
        if given["stats"].dim != dim[:3]:
            check_dims("stats", given["stats"], *dim[:3], 1)
        if "dbias" in node.outputs and "attn_mask" not in given:
            raise not_set("dbias needs a bias")
        return {port: layout.packed(given["attn_mask" if port == "dbias" else port[1:]].dim) for port in node.outputs}
