"""Pictures of graphs, as SVG."""

from collections.abc import Mapping, Sequence

from hipgraph.drawing.figure import AnyNode, Placement, figure_of
from hipgraph.drawing.layout import arrange
from hipgraph.drawing.svg import render

__all__ = ["Placement", "draw"]


def draw(title: str, nodes: Sequence[AnyNode], placements: Mapping[AnyNode, Placement] | None = None) -> str:
    """`nodes` need not be valid or sorted. With `placements`, it shows who runs each and which are fused."""
    figure = figure_of(nodes, placements or {})
    arrange(figure)
    return render(title, figure)
