"""Turns one ATen op into nodes: by its converter, or else through PyTorch's decomposition of it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from hipgraph.errors import InvalidGraphError
from hipgraph.torch.converters import CONVERTERS, Site
from hipgraph.torch.decomposition import decompose
from hipgraph.torch.forms import Form, UnsupportedError, concrete
from hipgraph.torch.segment import TYPES, Segment, Value

MAX_DEPTH = 10  # some decompositions call their own op, and a few never stop


class _Unreadable:
    """What a converter gets for a value with no tensor. Only one that never looks at it succeeds."""

    def __init__(self, form: Form) -> None:
        self._reason = "an operand is " + ("empty" if form.is_empty else f"{form.dtype} on {form.device}")

    def __getattr__(self, name: str) -> NoReturn:
        raise UnsupportedError(self._reason)


def translate(
    segment: Segment,
    op: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    expected: Any,
    unused: Collection[int] = (),
    depth: int = 0,
) -> Any:
    """The Value, or the list of them, of an op whose results have the `expected` forms."""
    if torch.Tag.nondeterministic_seeded in op.tags and str(op) not in CONVERTERS:
        raise UnsupportedError("it draws random numbers")
    results = expected if isinstance(expected, list) else [expected]
    if op._schema.is_mutable or depth > MAX_DEPTH or not isinstance(results[0], Form | None) or not any(results):
        raise UnsupportedError
    if isinstance(expected, Form) and expected.is_empty and op.namespace in ("aten", "prims"):
        return Value(expected, None)
    try:
        values = _converted(segment, op, args, kwargs, results, unused)
    except UnsupportedError as refusal:
        try:
            values = _decomposed(segment, op, args, kwargs, results, depth + 1)
        except UnsupportedError:
            raise refusal from None
    return values if isinstance(expected, list) else values[0]


def _converted(
    segment: Segment,
    op: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    results: list[Any],
    unused: Collection[int],
) -> list[Any]:
    if str(op) not in CONVERTERS:
        raise UnsupportedError
    rest = op._schema.arguments[len(args) :]
    given = [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]
    if any(isinstance(argument, complex) for argument in given):
        raise UnsupportedError("an operand is complex")
    site = Site(segment.graph, tree_map_only(Value, lambda value: value.form, given), results, unused)
    try:
        made = CONVERTERS[str(op)](site, *tree_map_only(Value, lambda v: v.tensor or _Unreadable(v.form), given))
        return _fitted(segment, site, made if isinstance(made, list | tuple) else [made])
    except InvalidGraphError as error:
        raise UnsupportedError(str(error)) from None


def _decomposed(
    segment: Segment,
    op: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    results: list[Any],
    depth: int,
) -> list[Any]:
    steps, returned, values = decompose(op, args, kwargs)

    def value_of(tensor: torch.Tensor) -> Value:
        if id(tensor) not in values:  # a literal of the decomposition
            form = concrete(tensor, {})
            values[id(tensor)] = Value(form, segment.read(form, None, tensor))
        return values[id(tensor)]

    for step in steps:
        operands = tree_map_only(torch.Tensor, value_of, (step.args, step.kwargs))
        made = translate(segment, step.op, operands[0], operands[1], concrete(step.result, {}), (), depth)
        values |= zip(map(id, tree_leaves(step.result)), tree_leaves(made), strict=True)
    tensors = [value_of(tensor).tensor if isinstance(tensor, torch.Tensor) else None for tensor in returned]
    if any(not tensor and isinstance(f, Form) and not f.is_empty for tensor, f in zip(tensors, results, strict=True)):
        raise UnsupportedError
    return _fitted(segment, Site(segment.graph, [], results, ()), tensors)


def _fitted(segment: Segment, site: Site, tensors: Sequence[Any]) -> list[Any]:
    """Gives each result its expected dims and type. Those that were left out have no meaning."""
    values = list(site.results)
    for place, form in enumerate(site.results):
        if isinstance(form, Form):
            tensor = tensors[place] if place < len(tensors) and not form.is_empty else None
            if tensor and (form.dtype not in TYPES or form.device != segment.device):
                raise UnsupportedError(f"its result is {form.dtype} on {form.device}")
            values[place] = Value(form, tensor and site.reshape(site.cast(tensor, form.dtype), form.dim))
    return values
