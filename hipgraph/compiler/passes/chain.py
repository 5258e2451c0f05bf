"""Sees an attention stage as two matrix products with pointwise work between them."""

from dataclasses import dataclass

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr, Stage
from hipgraph.compiler.passes.contraction import Contraction


@dataclass(frozen=True)
class Chain:
    """Each sweep sums weight[rows, depth] * operand[depth, columns] over the depth, plainly or under a softmax.

    The weights are pointwise in `dots`: products of one matrix along the rows with one along the depth.
    """

    sweeps: tuple[Expr, ...]
    dots: tuple[Expr, ...]
    batch: tuple[Expr, ...]
    rows: tuple[Expr, ...]
    columns: tuple[Expr, ...]
    depth: tuple[Expr, ...]

    @classmethod
    def of(cls, stage: Stage) -> "Chain | None":
        if not stage.is_contraction or Contraction.of(stage):
            return None
        sweeps = [reduction for reduction in stage.reductions if reduction not in stage.nested_reductions]
        operands = [operand for sweep in sweeps if (operand := factors(sweep)[1])]
        if not operands or len({sweep.attr[1] for sweep in sweeps}) > 1:
            return None
        gates = [expr for sweep in sweeps for expr in (*sweep.args[:-1], factors(sweep)[0])]
        rows = tuple(v for v in stage.outer if not any(v in operand.vars for operand in operands))
        columns = tuple(v for v in stage.outer if v not in rows and not any(v in gate.vars for gate in gates))
        batch = tuple(v for v in stage.outer if v not in rows and v not in columns)
        return cls(tuple(sweeps), tuple(stage.nested_reductions), batch, rows, columns, sweeps[0].attr[1])


def factors(sweep: Expr) -> tuple[Expr, Expr | None]:
    """The weight and the operand of a sweep's last member. A softmax that only gives statistics has no operand."""
    term = sweep.args[-1]
    if term.is_const:
        return term, None
    return (term.args[0], term.args[1]) if term.op == "mul" else (ir.const(1, term.type), term)
