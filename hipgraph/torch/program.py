"""Cuts a graph of ATen ops into plans and the PyTorch calls between them, and writes that as one function.

Nodes join the open segment in order. One that stays in PyTorch runs ahead of that segment if it can, or closes it.
A view is an index map inside a plan. Outside one it is PyTorch's own view of its base, so results alias as in eager.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from hipgraph.torch.forms import Form, Symbols, UnsupportedError, concrete
from hipgraph.torch.options import Options
from hipgraph.torch.segment import Segment, Value
from hipgraph.torch.translation import translate


def make_program(
    module: fx.GraphModule,
    options: Options,
    device: torch.device,
    frozen: Mapping[int, Callable[[], Any]],
    symbols: Symbols,
    sizes: Sequence[int],
) -> Any:
    inputs = module.graph.find_nodes(op="placeholder")
    weights = {inputs[slot]: weight() for slot, weight in frozen.items()}
    writer = _Writer(module, options, device, weights, dict(zip(symbols.sources, sizes, strict=True)))
    for node in module.graph.nodes:
        writer.add(node)
    options.report(writer.reasons)
    return fx.GraphModule(module, writer.program).forward


class _Writer:
    def __init__(
        self,
        module: fx.GraphModule,
        options: Options,
        device: torch.device,
        weights: Mapping[fx.Node, torch.Tensor],
        known: Mapping[Any, int],
    ) -> None:
        self._module, self._weights, self._known = module, weights, known
        self._new_segment = partial(Segment, device, options)
        self._segment = self._new_segment()
        self._inside: dict[fx.Node, Any] = {}  # all that the open segment has read or made
        self._made: dict[fx.Node, None] = {}  # those of its nodes that exist nowhere else
        self._outside: dict[fx.Node, Any] = {}  # nodes of the program, and numbers
        self._views: set[fx.Node] = set()  # and literals: redone on whichever side needs them
        self._visited: set[fx.Node] = set()
        self.program = fx.Graph()
        self.reasons: dict[str, str] = {}

    def add(self, node: fx.Node) -> None:
        if node in self._visited:
            return
        if node.op != "call_function":
            self._leave(node)
        else:
            try:
                self._take(node)
            except UnsupportedError as error:
                self._leave(node)
                self._note(node, str(error))
        self._visited.add(node)

    def _take(self, node: fx.Node) -> None:
        expected = self._expected(node)
        if isinstance(expected, int | float) or (expected is None and node.target is operator.getitem):
            self._outside[node] = expected
            return
        if not isinstance(node.target, torch._ops.OpOverload):
            raise UnsupportedError
        if node.target is torch.ops.aten.as_strided.default and _counts_from_an_inputs_storage(node):
            raise UnsupportedError("an input's place in its storage may differ between calls")
        values = self._inside[node] = self._translated(node)
        taken = [node]
        if isinstance(values, list):
            for item in node.users:
                if isinstance(value := values[item.args[1]], Value):
                    self._inside[item] = value
                    taken.append(item)
                else:
                    self._outside[item] = value
            self._visited.update(node.users)
        if node.target.is_view or _is_literal(node):
            self._views.update(taken)
        else:
            self._made |= dict.fromkeys(taken)

    def _leave(self, node: fx.Node) -> None:
        """Copies a node into the program."""
        may_write = node.op == "call_function" and getattr(getattr(node.target, "_schema", None), "is_mutable", False)
        if may_write or any(map(self._is_pending, node.all_input_nodes)):
            self._close()
        copy = self.program.node_copy(node, self._outer)
        if node.op == "call_function" and not _is_view(node) and isinstance(form := self._form(node), Form):
            copy = self._call(form.conform, copy)
        self._outside[node] = copy

    def _note(self, node: fx.Node, reason: str) -> None:
        """Work on numbers and on the host's scalars is not worth a warning."""
        values = [other.meta.get("val") for other in (node, *node.all_input_nodes)]
        if isinstance(form := self._form(node), Form) and form.is_host_scalar(self._segment.device):
            return
        if node.target is not operator.getitem and any(isinstance(x, torch.Tensor) for x in tree_leaves(values)):
            self.reasons.setdefault(str(getattr(node.target, "overloadpacket", node.target)), reason)

    def _close(self) -> None:
        needed = [node for node in self._made if isinstance(self._inside[node], Value) and self._escapes(node)]
        computed = [node for node in needed if self._inside[node].tensor]
        if computed:
            launch, sources = self._segment.build([self._inside[node] for node in computed])
            results = self._call(launch, *map(self._outer, sources))
            for place, node in enumerate(computed):
                self._outside[node] = self.program.call_function(operator.getitem, (results, place))
        for node in needed:
            if node not in self._outside:
                self._outside[node] = self._call(self._inside[node].form.allocate)
        self._segment, self._inside, self._made = self._new_segment(), {}, {}

    def _translated(self, node: fx.Node) -> Any:
        if node.target is operator.getitem:
            return self._inner(node.args[0])[node.args[1]]
        expected = self._expected(node)
        if _is_literal(node):
            return Value(expected, self._segment.read(expected, node, self._attribute(node.args[0])))
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._inner)
        unused = set(range(len(expected))) - {u.args[1] for u in node.users} if isinstance(expected, list) else set()
        return translate(self._segment, node.target, args, kwargs, expected, unused)

    def _inner(self, node: fx.Node) -> Any:
        """A node's value in the open segment."""
        if node not in self._inside:
            if node in self._views:
                self._inside[node] = self._translated(node)
            elif isinstance(expected := self._expected(node), Form):
                self._inside[node] = Value(expected, self._segment.read(expected, node, self._weights.get(node)))
            else:
                return expected
        return self._inside[node]

    def _outer(self, node: fx.Node) -> Any:
        """A node's value in the program."""
        if node not in self._outside:
            self._outside[node] = self.program.node_copy(node, self._outer)
        return self._outside[node]

    def _is_pending(self, node: fx.Node) -> bool:
        return self._is_pending(node.args[0]) if node in self._views else node in self._made

    def _escapes(self, node: fx.Node) -> bool:
        return any(user not in self._visited or (user in self._views and self._escapes(user)) for user in node.users)

    def _expected(self, node: fx.Node) -> Any:
        return concrete(self._attribute(node) if node.op == "get_attr" else node.meta.get("val"), self._known)

    def _attribute(self, node: fx.Node) -> Any:
        return operator.attrgetter(node.target)(self._module)

    def _form(self, node: fx.Node) -> Any:
        try:
            return self._expected(node)
        except UnsupportedError:
            return None

    def _call(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        """FX prints a target by its name, which of all callables only a plain function is sure to have."""

        def call(*values: Any) -> Any:
            return function(*values)

        return self.program.call_function(call, args)


def _is_literal(node: fx.Node) -> bool:
    """What `torch.tensor([...])` leaves. It starts on the host, but as a constant it is copied only once."""
    return node.target is torch.ops.aten.lift_fresh_copy.default and node.args[0].op == "get_attr"


def _is_view(node: fx.Node) -> bool:
    return _is_view(node.args[0]) if node.target is operator.getitem else getattr(node.target, "is_view", False)


def _counts_from_an_inputs_storage(as_strided: fx.Node) -> bool:
    base, *settings = as_strided.args
    while base.op == "call_function" and _is_view(base):
        base = base.args[0]
    offset = settings[2] if len(settings) > 2 else as_strided.kwargs.get("storage_offset")
    return base.op == "placeholder" and offset is not None
