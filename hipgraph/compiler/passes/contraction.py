"""Sees a contraction stage as a batched matrix product with index maps."""

from dataclasses import dataclass, replace

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr, Stage

# With fewer, a matrix tile would be mostly padding.
DENSE_COLUMNS = 8
DENSE_DEPTH = 8
FEW_ROWS = 40  # for these, a CPU reads the right side where it lies sooner than it could pack it


@dataclass(frozen=True)
class Contraction:
    """result[batch, rows, columns] = the sum over depth of left[batch, rows, depth] * right[batch, depth, columns]."""

    reduction: Expr
    left: Expr
    right: Expr
    batch: tuple[Expr, ...]
    rows: tuple[Expr, ...]
    columns: tuple[Expr, ...]
    depth: tuple[Expr, ...]

    @classmethod
    def of(cls, stage: Stage) -> "Contraction | None":
        """Beside the product, a stage of integers may sum the left side alone, for the right one's zero point."""
        if not stage.is_contraction or not stage.reductions or stage.nested_reductions:
            return None
        reduction = max(stage.reductions, key=lambda reduction: (len(reduction.vars), reduction.depth))
        return None if len(stage.reductions) > 1 and reduction.type.is_float else cls._within(stage, reduction)

    @classmethod
    def each_of(cls, stage: Stage) -> list["Contraction"]:
        """All its reductions, if they are products with the same batch, rows and columns."""
        if not stage.is_contraction or stage.nested_reductions:
            return []
        found = [product for reduction in stage.reductions if (product := cls._within(stage, reduction))]
        is_alike = len({(product.batch, product.rows, product.columns) for product in found}) == 1
        return found if is_alike and len(found) == len(stage.reductions) else []

    @classmethod
    def _within(cls, stage: Stage, reduction: Expr) -> "Contraction | None":
        if reduction.attr[0] is not ir.SUM or reduction.args[0].op not in ("mul", "byte_dot"):
            return None
        left, right = reduction.args[0].args[:2]
        return cls(
            reduction,
            left,
            right,
            tuple(v for v in stage.outer if v in left.vars and v in right.vars),
            tuple(v for v in stage.outer if v not in right.vars),
            tuple(v for v in stage.outer if v in right.vars and v not in left.vars),
            reduction.attr[1],
        )

    @property
    def transposed(self) -> "Contraction":
        return replace(self, left=self.right, right=self.left, rows=self.columns, columns=self.rows)

    @property
    def size(self) -> tuple[int, int, int, int]:
        """The most rows, columns, depth and batches that it has."""
        return ir.points(self.rows), ir.points(self.columns), ir.points(self.depth), ir.points(self.batch)

    @property
    def is_dense(self) -> bool:
        rows, columns, depth, _ = self.size
        return rows > 1 and columns >= DENSE_COLUMNS and depth >= DENSE_DEPTH
