"""Writes an arranged figure as SVG. It has no style sheet and no ids, which would leak into a notebook's page."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from itertools import cycle, pairwise

from hipgraph.drawing.figure import LINE_HEIGHT, Box, Edge, Figure, shortened, text_width

_MARGIN, _HEADING, _HALO = 20, 30, 6
_INK, _FAINT = "#1f2933", "#66727f"
_ENGINE_COLOURS = ("#c5dcf7", "#fbdcb4", "#c9e9c6", "#e3d0f2", "#f8cdd3", "#c2e9e8")
_FRAMES = {
    "node": f'rx="5" fill="#fff" stroke="{_INK}"',
    "input": 'rx="11" fill="#eaf2fd" stroke="#4a7fc1"',
    "constant": 'rx="11" fill="#f3f4f6" stroke="#b4bcc6"',
    "output": 'rx="11" fill="#e8f6ea" stroke="#3f9152"',
    "repeat": f'rx="11" fill="#fff" stroke="{_FAINT}" stroke-dasharray="3 2"',
}


def render(title: str, figure: Figure) -> str:
    title, top = shortened(title, 80), _MARGIN + _HEADING * bool(title)
    width = max([text_width(title), *(box.x + box.width / 2 for box in figure.boxes)]) + 2 * _MARGIN
    height = max((box.y + box.height / 2 for box in figure.boxes), default=0) + top + _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
            f'viewBox="{-_MARGIN} {-top} {width:.0f} {height:.0f}" font-family="monospace" font-size="11">',
            f'<rect x="{-_MARGIN}" y="{-top}" width="{width:.0f}" height="{height:.0f}" fill="#fff"/>',
            f'<text y="{10 - _HEADING}" font-weight="bold" fill="{_INK}">{escape(title)}</text>',
            *_groups(figure),
            f'<g fill="none" stroke="{_FAINT}">',
            *_edges(figure.edges),
            '</g><g text-anchor="middle">',
            *(_box(box) for box in figure.boxes if box.kind != "bend"),
            "</g></svg>\n",
        ]
    )


def _groups(figure: Figure) -> Iterator[str]:
    """Each node lies on its engine's colour, which runs on unbroken between nodes that are fused."""
    colours = dict(zip(sorted({box.engine for box in figure.boxes if box.engine}), cycle(_ENGINE_COLOURS)))
    for path in figure.fused:
        curves = "".join(f"{_curve(source, target, target.x)}v{target.height:.1f}" for source, target in pairwise(path))
        colour = colours[path[0].engine or ""]
        yield f'<path class="fused" d="{curves}" fill="none" stroke="{colour}" stroke-width="44"/>'
        yield f'<rect {_frame(path[1], _HALO)} rx="10" fill="{colour}"/>'
    for box in figure.boxes:
        if box.engine:
            yield f'<rect {_frame(box, _HALO)} rx="10" fill="{colours[box.engine]}"/>'


def _edges(edges: Sequence[Edge]) -> Iterator[str]:
    arriving: dict[Box, list[Edge]] = defaultdict(list)
    for edge in edges:
        arriving[edge.target].append(edge)
    for target, group in arriving.items():
        spacing = min(16, target.width / len(group))
        ending = {"bend": f"v{target.height:.1f}", "virtual": ""}.get(target.kind, "m-3 -5l3 5l3 -5")
        for place, edge in enumerate(sorted(group, key=lambda edge: edge.source.x)):
            x = target.x + spacing * (place - (len(group) - 1) / 2)
            yield f'<path d="{_curve(edge.source, target, x)}{ending}"><title>{escape(edge.port)}</title></path>'


def _curve(source: Box, target: Box, x: float) -> str:
    start, end = source.y + source.height / 2, target.y - target.height / 2
    middle = (start + end - 5) / 2
    return f"M{source.x:.1f} {start:.1f}C{source.x:.1f} {middle:.1f} {x:.1f} {middle:.1f} {x:.1f} {end - 5:.1f}v5"


def _frame(box: Box, margin: float = 0) -> str:
    width, height = box.width + 2 * margin, box.height + 2 * margin
    return f'x="{box.x - width / 2:.1f}" y="{box.y - height / 2:.1f}" width="{width:.1f}" height="{height:.1f}"'


def _box(box: Box) -> str:
    parts = [f'<g class="{box.kind}"><title>{escape(shortened(box.hint, 400))}</title>']
    if box.kind in _FRAMES:
        parts.append(f"<rect {_frame(box)} {_FRAMES[box.kind]}/>")
    for number, line in enumerate(box.lines):
        y = box.y + 4 + LINE_HEIGHT * (number - (len(box.lines) - 1) / 2)
        is_heading = number == 0 and (box.kind == "node" or len(box.lines) > 1)
        style = f'fill="{_INK}" font-weight="bold"' if is_heading else f'fill="{_FAINT}"'
        parts.append(f'<text x="{box.x:.1f}" y="{y:.1f}" {style}>{escape(line)}</text>')
    return "".join(parts) + "</g>"
