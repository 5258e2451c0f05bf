"""Places the boxes of each layer near their neighbours, with no overlap."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain

from hipgraph.drawing.figure import Box, Figure

_ACROSS, _DOWN = 18, 20  # the gaps between boxes
_SWEEPS = 4
_LIGHT = 1e-4  # the pull of a loose end, or of a weight and its reshape, which should not bend the main line


def arrange(figure: Figure) -> None:
    """Sets every box's centre, so that the figure starts at the origin."""
    by_layer: dict[int, list[Box]] = defaultdict(list)
    above: dict[Box, list[Box]] = defaultdict(list)
    below: dict[Box, list[Box]] = defaultdict(list)
    for box in figure.boxes:
        by_layer[box.layer].append(box)
    for source, target, _ in figure.edges:
        above[target].append(source)
        below[source].append(target)
    layers = [by_layer[number] for number in sorted(by_layer)]
    depths: dict[Box, int] = {}
    for box in chain(*layers):
        depths[box] = max((depths[source] + 1 for source in above[box]), default=0)
    pulls = {box: 1 if depths[box] > 2 and below[box] else _LIGHT for box in figure.boxes}
    both = {box: above[box] + below[box] for box in figure.boxes}
    for _ in range(_SWEEPS):
        for layer in layers:
            _place(layer, above, pulls)
        for layer in reversed(layers):
            _place(layer, below, pulls)
    for layer in (*layers, *reversed(layers)) * _SWEEPS:
        _place(layer, both, pulls, may_reorder=False)
    _straighten(layers, above)

    left, top = min((box.x - box.width / 2 for box in figure.boxes), default=0), 0.0
    runs: dict[int, float] = defaultdict(float)
    for source, target, _ in figure.edges:
        runs[source.layer] = max(runs[source.layer], abs(source.x - target.x))
    for layer in layers:
        height = max(box.height for box in layer)
        for box in layer:
            box.x, box.y = box.x - left, top + height / 2
            box.height = box.height or height  # a bend runs straight past its neighbours
        top += height + _DOWN + min(runs[layer[0].layer] / 10, 3 * _DOWN)  # long sideways edges need room to part


def _straighten(layers: Sequence[Sequence[Box]], above: Mapping[Box, Sequence[Box]]) -> None:
    """Lines up consecutive bends for as long as their neighbours leave them a common place."""
    lanes: dict[Box, tuple[list[Box], float, float]] = {}  # by their last bend
    for layer in layers:
        for left, box, right in zip([None, *layer], layer, [*layer[1:], None], strict=False):
            if box.kind != "bend":
                continue
            low, high = _limit(box, left, -1), _limit(box, right, 1)
            bends, lowest, highest = lanes.pop(above[box][0], ([], low, high))
            if max(low, lowest) > min(high, highest):
                lanes[bends[-1]], bends, lowest, highest = (bends, lowest, highest), [], low, high
            lanes[box] = [*bends, box], max(low, lowest), min(high, highest)
    for bends, low, high in lanes.values():
        x = min(max(bends[-1].x, low), high)
        for bend in bends:
            bend.x = x


def _limit(bend: Box, neighbour: Box | None, side: int) -> float:
    """How far a bend may go to one side. Two bends share the room between them, since both may move."""
    if neighbour is None:
        return side * math.inf
    edge = (bend.x + neighbour.x) / 2 if neighbour.kind == "bend" else neighbour.x - side * neighbour.width / 2
    return edge - side * _ACROSS / 2


def _place(
    layer: list[Box], neighbours: Mapping[Box, Sequence[Box]], pulls: Mapping[Box, float], may_reorder: bool = True
) -> None:
    """The least-squares positions in one order: boxes that would collide pool into a run that moves as one."""
    wishes = {}
    for box in layer:
        weights = [(min(pulls[box], pulls[other]), other.x) for other in neighbours[box]] or [(_LIGHT, box.x)]
        total = sum(weight for weight, _ in weights)
        wishes[box] = sum(weight * x for weight, x in weights) / total, total
    if may_reorder:
        layer.sort(key=lambda box: round(wishes[box][0]))
    offsets, edge = [], 0.0
    runs: list[tuple[float, float, int]] = []  # shift, weight, boxes
    for box in layer:
        offsets.append(edge + box.width / 2)
        edge += box.width + _ACROSS
        shift, weight, count = wishes[box][0] - offsets[-1], wishes[box][1], 1
        while runs and runs[-1][0] > shift:
            other_shift, other_weight, other_count = runs.pop()
            shift = (shift * weight + other_shift * other_weight) / (weight + other_weight)
            weight, count = weight + other_weight, count + other_count
        runs.append((shift, weight, count))
    shifts = (shift for shift, _, count in runs for _ in range(count))
    for box, offset, shift in zip(layer, offsets, shifts, strict=True):
        box.x = offset + shift
