"""Keeps a long float32 sum accurate, however few threads share it."""

import math

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr, Stage, Type
from hipgraph.compiler.target import Target


def compensate(stage: Stage, target: Target) -> Stage:
    """Contractions are left alone: they are bound by arithmetic, and the longest of them are split."""
    longest = 8192 if target.is_gpu else 1024  # on a GPU a team shares each sum

    def exact(expr: Expr) -> Expr:
        if expr.op != "pick" or expr.type is not Type.F32:
            return expr
        (reducer, variables), term = expr.args[0].attr, expr.args[0].args[0]
        if reducer is not ir.SUM or ir.points(variables) <= longest:
            return expr
        total, lost = ir.COMPENSATED_SUM.over(variables, term, ir.const(0, Type.F32))
        return ir.select(ir.apply("abs", total) < math.inf, total + lost, total)

    return (
        stage if stage.is_contraction or not stage.reductions else stage.mapped(lambda roots: ir.rewrite(roots, exact))
    )
