"""Rewrites only one of the stages that differ in nothing but their buffers, as the blocks of a network do."""

from collections.abc import Callable, Hashable, Iterable, Iterator

from hipgraph.compiler.ir.expr import Expr, node
from hipgraph.compiler.ir.index import floordiv
from hipgraph.compiler.ir.stage import Buffer, Stage, Store
from hipgraph.graph.lazy import lazy


def once_per_form(stages: Iterable[Stage], rewrite: Callable[[Stage], Stage]) -> Iterator[Stage]:
    """`rewrite` of each stage. It may look only at the form, change only expressions and loops, and add no buffer."""
    models: dict[Hashable, tuple[Stage, list[int]]] = {}
    for stage in stages:
        if found := models.get(stage.form):
            model, places = found
            yield _Twin.of(model, stage, [stage.buffers[place] for place in places])
        else:
            model = rewrite(stage)
            models[stage.form] = model, [stage.buffers.index(buffer) for buffer in model.buffers]
            yield model


class _Twin(Stage):
    """A rewritten stage on other buffers. Its stores are made at first use, as a reused kernel needs none."""

    _model: Stage

    @classmethod
    def of(cls, model: Stage, original: Stage, buffers: list[Buffer]) -> Stage:
        twin = object.__new__(cls)
        vars(twin).update(
            _model=model,
            outer=model.outer,
            inner=model.inner,
            form=model.form,
            buffers=buffers,
            nodes=original.nodes,
            is_contraction=original.is_contraction,
            window=original.window,
            is_backward=original.is_backward,
            writes=original.writes,
            scatters=model.scatters,
        )
        return twin

    @lazy
    def stores(self) -> tuple[Store, ...]:
        """Nothing is simplified, which keeps the model's form."""
        own = dict(zip(self._model.buffers, self.buffers, strict=True))
        new: dict[Expr, Expr] = {}
        for expr in self._model.bound_exprs:
            args = tuple(map(new.get, expr.args, expr.args))
            attr = own[expr.attr] if expr.op == "load" else expr.attr
            if expr.op == "mod" and attr:
                attr = floordiv(*args)
            new[expr] = node(expr.op, expr.type, args, attr, (expr.lo, expr.hi))
        return tuple(
            Store(own[buffer], tuple(map(new.get, at, at)), new.get(value, value), new.get(mask, mask), writes)
            for buffer, at, value, mask, writes in self._model.stores
        )
