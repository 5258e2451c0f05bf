"""Rewrites only one of the stages that differ in nothing but their buffers, as the blocks of a network do."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

from hipgraph.compiler.ir.expr import Expr, node
from hipgraph.compiler.ir.index import floordiv
from hipgraph.compiler.ir.stage import Buffer, Stage, Store
from hipgraph.graph.lazy import fill_in


def once_per_form(stages: Iterable[Stage], rewrite: Callable[[Stage], Stage]) -> Iterator[Stage]:
    """`rewrite` of each stage. It may look only at the form, and must add no buffer and keep the nodes and window."""
    models: dict[Hashable, tuple[Stage, Stage]] = {}
    for stage in stages:
        if found := models.get(stage.form):
            before, after = found
            yield _twin(after, dict(zip(before.buffers, stage.buffers, strict=True)), stage)
        else:
            models[stage.form] = stage, (after := rewrite(stage))
            yield after


def _twin(model: Stage, buffers: Mapping[Buffer, Buffer], stage: Stage) -> Stage:
    """`model` on other buffers, with the nodes and window of `stage`. Nothing is simplified, so the form is kept."""
    new: dict[Expr, Expr] = {}
    for expr in model.bound_exprs:
        args = tuple(map(new.get, expr.args, expr.args))
        attr = buffers[expr.attr] if expr.op == "load" else expr.attr
        if expr.op == "mod" and attr:
            attr = floordiv(*args)
        new[expr] = node(expr.op, expr.type, args, attr, (expr.lo, expr.hi))
    stores = [
        Store(buffers[buffer], tuple(map(new.get, at, at)), new.get(value, value), new.get(mask, mask), writes)
        for buffer, at, value, mask, writes in model.stores
    ]
    twin = Stage(
        model.outer, model.inner, tuple(stores), stage.nodes, model.is_contraction, stage.window, model.is_backward
    )
    fill_in(twin, "form", model.form)
    fill_in(twin, "buffers", [buffers[buffer] for buffer in model.buffers])
    return twin
