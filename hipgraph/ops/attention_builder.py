"""The builder methods of attention."""

import math
from typing import Any, Unpack

from hipgraph.errors import InvalidGraphError
from hipgraph.graph.structure import Operand
from hipgraph.graph.tensor import Tensor, integer
from hipgraph.ops.attention import DiagonalAlignment, Sdpa, SdpaBackward
from hipgraph.ops.builder import Builder, NodeOptions, float32

Inputs = dict[str, Operand | None]


class AttentionOptions(NodeOptions, total=False):
    """What the forward and backward methods share. A backward node needs the values that its forward node had."""

    attn_scale: Operand | None  # 1 / sqrt(D) by default
    bias: Tensor | None  # added to the scaled scores
    use_causal_mask: bool  # short for right_bound=0
    diagonal_alignment: DiagonalAlignment | str
    left_bound: int | None  # how many keys before its diagonal a query sees
    right_bound: int | None
    use_alibi_mask: bool
    seq_len_q: Tensor | None
    seq_len_kv: Tensor | None
    dropout_probability: float | None
    seed: Operand | None
    offset: Operand | None
    dropout_mask: Tensor | None
    dropout_scale: Operand | None


class AttentionBuilder(Builder):
    def sdpa(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_scale: Operand | None = None,
        use_causal_mask: bool = False,
        *,
        generate_stats: bool = False,
        sink_token: Tensor | None = None,
        page_table_k: Tensor | None = None,
        page_table_v: Tensor | None = None,
        max_seq_len_kv: int | None = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """Attention over [batch, heads, sequence, depth]. Returns o, and stats if they are generated.

        The other options are those of AttentionOptions.
        """
        settings, inputs, rest = self._attention(q, attn_scale=attn_scale, use_causal_mask=use_causal_mask, **options)
        keys = None if max_seq_len_kv is None else integer("max_seq_len_kv", max_seq_len_kv)
        op = Sdpa(**settings, generate_stats=bool(generate_stats), max_seq_len_kv=keys)
        inputs |= {"sink_token": sink_token, "page_table_k": page_table_k, "page_table_v": page_table_v}
        made = self.add_node(op, {"q": q, "k": k, "v": v, **inputs}, op.outputs[: 2 if generate_stats else 1], **rest)
        return made["o"], made.get("stats")

    def sdpa_backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        o: Tensor,
        dO: Tensor,
        stats: Tensor,
        *,
        compute_dbias: bool = False,
        **options: Unpack[AttentionOptions],
    ) -> tuple[Tensor, ...]:
        """Returns dq, dk and dv, then dbias if it is asked for."""
        settings, inputs, rest = self._attention(q, **options)
        op = SdpaBackward(**settings)
        inputs = {"q": q, "k": k, "v": v, "o": o, "do": dO, "stats": stats, **inputs}
        return tuple(self.add_node(op, inputs, op.outputs[: 4 if compute_dbias else 3], **rest).values())

    def _attention(
        self,
        q: Tensor,
        /,
        *,
        attn_scale: Operand | None = None,
        bias: Tensor | None = None,
        use_causal_mask: bool = False,
        diagonal_alignment: DiagonalAlignment | str = DiagonalAlignment.TOP_LEFT,
        left_bound: int | None = None,
        right_bound: int | None = None,
        use_alibi_mask: bool = False,
        seq_len_q: Tensor | None = None,
        seq_len_kv: Tensor | None = None,
        dropout_probability: float | None = None,
        seed: Operand | None = None,
        offset: Operand | None = None,
        dropout_mask: Tensor | None = None,
        dropout_scale: Operand | None = None,
        **rest: Unpack[NodeOptions],
    ) -> tuple[dict[str, Any], Inputs, NodeOptions]:
        """Sorts the options into the op's settings, its inputs, and the node's own."""
        self.rank_of(q)
        if use_causal_mask and right_bound not in (None, 0):
            raise InvalidGraphError(f"sdpa: use_causal_mask means right_bound=0, but right_bound is {right_bound}")
        if dropout_probability is None and (seed is not None or offset is not None):
            raise InvalidGraphError("sdpa: seed and offset need dropout_probability")
        if attn_scale is None:
            attn_scale = 1 / math.sqrt(max(q.dim[-1], 1))
        bounds = {"left_bound": left_bound, "right_bound": 0 if use_causal_mask else right_bound}
        settings = {
            "alibi_mask": bool(use_alibi_mask),
            "padding_mask": seq_len_q is not None,
            "dropout_probability": float32("dropout_probability", dropout_probability),
            "attn_scale_value": None if isinstance(attn_scale, Tensor) else float32("attn_scale", attn_scale),
            "diagonal_alignment": DiagonalAlignment.parse(diagonal_alignment),
            **{name: None if bound is None else integer(name, bound) for name, bound in bounds.items()},
        }
        inputs: Inputs = {
            "attn_mask": bias,
            "scale": attn_scale if isinstance(attn_scale, Tensor) else None,
            "seq_len_q": seq_len_q,
            "seq_len_kv": seq_len_kv,
            "seed": seed,
            "offset": 0 if seed is not None and offset is None else offset,
            "dropout_mask": dropout_mask,
            "dropout_scale": dropout_scale,
        }
        return settings, inputs, rest
