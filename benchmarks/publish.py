"""Makes the GPU tables and the chart of docs/performance.md from files that `python -m benchmarks --json` wrote.

It needs no GPU. Where files overlap, the later one's figure counts.
"""

import argparse
import json
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.report import PEERS
from benchmarks.rows import GROUPS, TARGETS

START, END = "<!-- benchmarks.publish -->", "<!-- end of benchmarks.publish -->"
ENGINES = {"cupy": "`cupy`", "cupy+tuned": "`cupy`, tuned", "all+tuned": "All engines, tuned"}
INTERFACES = {"cupy": "Graph API", "hg.jit": "`hg.jit`", "onnx": "ONNX", "torch.compile": "`torch.compile`"}


class Suite(NamedTuple):
    group: str
    title: str
    peers: Sequence[str]
    columns: dict[str, str]  # the heading of each of our contenders
    mean_target: float | None


SUITES = [
    Suite("open", "Rows that leave room", PEERS["cuda"], ENGINES, 2.0),
    Suite("tight", "Rows near the floor", PEERS["cuda"], ENGINES, None),
    Suite("untuned", "Untuned rows, beside torch.compile", ["compile"], INTERFACES, 1.3),
]


class Reading(NamedTuple):
    seconds: float | None  # None if it failed
    run: int


class Line(NamedTuple):
    name: str
    floor: float | None
    peer: str
    peer_reading: Reading
    ours: dict[str, Reading]

    def ratio(self, contender: str) -> float | None:
        reading = self.ours.get(contender)
        return self.peer_reading.seconds / reading.seconds if reading and reading.seconds else None


class Results:
    def __init__(self, runs: Sequence[dict]) -> None:
        machines = [run["machine"] for run in runs]
        if len(hardware := {machine["hardware"] for machine in machines}) > 1:
            raise ValueError(f"the files are from different hardware: {', '.join(sorted(hardware))}")
        self.hardware = hardware.pop()
        self.versions = sorted({pair for machine in machines for pair in machine["versions"].items()})
        self._floors: dict[str, float] = {}
        self._readings: dict[str, dict[str, Reading]] = {}
        for number, run in enumerate(runs):
            for name, result in run.items():
                figures = result.get("seconds", {}) | dict.fromkeys(result.get("problems", ()))
                readings = self._readings.setdefault(name, {})
                readings |= {who: Reading(seconds, number) for who, seconds in figures.items()}
                if result.get("floor"):
                    self._floors[name] = result["floor"]

    def lines(self, suite: Suite) -> list[Line]:
        """One for each row that has a peer's time."""
        lines = []
        for row in GROUPS[suite.group]:
            readings = self._readings.get(row.name, {})
            if peers := {who: reading for who, reading in readings.items() if who in suite.peers and reading.seconds}:
                peer = min(peers, key=peers.get)
                ours = {who: readings[who] for who in suite.columns if who in readings}
                lines.append(Line(row.name, self._floors.get(row.name), peer, peers[peer], ours))
        return lines


def markdown(results: Results, chart_link: str) -> str:
    versions = ", ".join(f"{package} {version}" for package, version in results.versions)
    parts = [
        f"{results.hardware}; {versions}. Times are in microseconds, and ratios are in brackets.",
        f"![The peer's time over ours, for each row]({chart_link})",
    ]
    for suite in SUITES:
        if lines := results.lines(suite):
            parts += [f"### {suite.title}", _table(suite, lines), _verdicts(suite, lines)]
    if any("†" in part for part in parts):
        parts.append("† The peer was timed in another run.")
    return "\n\n".join(filter(None, parts))


def _table(suite: Suite, lines: list[Line]) -> str:
    table = [["Row", "Floor", "Peer", "Its time", *suite.columns.values(), "Target"]]
    table.append(["---", "--:", "---", *["--:"] * (len(suite.columns) + 2)])
    for line in lines:
        peer = [line.peer, _microseconds(line.peer_reading.seconds)]
        ours = [_cell(line, contender) for contender in suite.columns]
        table.append([line.name, _microseconds(line.floor), *peer, *ours, str(TARGETS[line.name])])
    means = [_mean([line.ratio(contender) for line in lines]) for contender in suite.columns]
    table.append(["Geometric mean", "", "", "", *means, str(suite.mean_target or "")])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)


def _cell(line: Line, contender: str) -> str:
    if not (reading := line.ours.get(contender)):
        return "-"
    if not reading.seconds:
        return "failed"
    mark = "†" if reading.run != line.peer_reading.run else ""
    return f"{_microseconds(reading.seconds)} ({line.ratio(contender):.2f}{mark})"


def _mean(ratios: list[float | None]) -> str:
    if not (known := list(filter(None, ratios))):
        return "-"
    return f"**{statistics.geometric_mean(known):.2f}**" + (f" of {len(known)} rows" if known != ratios else "")


def _verdicts(suite: Suite, lines: list[Line]) -> str:
    """Ratios are judged as they are printed."""
    verdicts = []
    for contender, heading in suite.columns.items():
        ratios = {line.name: round(ratio, 2) for line in lines if (ratio := line.ratio(contender))}
        lost = [name for name, ratio in ratios.items() if ratio < 1]
        short = [name for name, ratio in ratios.items() if 1 <= ratio < TARGETS[name]]
        if ratios:
            verdicts.append(f"- {heading}: loses {', '.join(lost) or 'no row'}.")
            verdicts[-1] += f" Level or ahead, but short of the target: {', '.join(short)}." if short else ""
    timed = {line.name for line in lines if line.ours}
    if missing := [row.name for row in GROUPS[suite.group] if row.name not in timed]:
        verdicts.append(f"- Not measured: {', '.join(missing)}.")
    return "\n".join(verdicts)


def _microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else format(seconds * 1e6, ".1f" if seconds < 99.95e-6 else ",.0f")


def draw(results: Results, path: Path) -> None:
    """Bars start at 1, so those of the rows that we lose point left."""
    import matplotlib
    from matplotlib.figure import Figure

    panels = [(suite, lines) for suite in SUITES if (lines := results.lines(suite))]
    heights = [len(lines) + 1 for _, lines in panels]
    figure = Figure((8, 1 + 0.3 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)
    for axes, (suite, lines) in zip(grid[:, 0], panels, strict=True):
        step, places = 0.8 / len(suite.columns), range(len(lines))
        for number, (contender, heading) in enumerate(suite.columns.items()):
            offset = (number + 0.5) * step - 0.4
            if bars := {n + offset: ratio - 1 for n, line in enumerate(lines) if (ratio := line.ratio(contender))}:
                axes.barh(list(bars), list(bars.values()), step, 1, label=heading.replace("`", ""), color=f"C{number}")
        axes.scatter([TARGETS[line.name] for line in lines], places, 200, "black", marker="|", label="Target")
        axes.axvline(1, color="gray", linewidth=0.8)
        axes.set_yticks(places, [line.name for line in lines])
        axes.set(title=suite.title, ylim=(len(lines) - 0.5, -0.5), axisbelow=True)
        axes.set_xscale("log", base=2, subs=[1.5])
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("{x:g}")
        axes.tick_params("x", which="both", labelbottom=True)
        axes.grid(axis="x", which="both", alpha=0.3)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.supxlabel(f"The peer's time over ours, on {results.hardware}", fontsize="medium")
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):  # the same results give the same file
        figure.savefig(path, metadata={"Date": None})


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument(
        "--page",
        type=Path,
        default=Path(__file__).parents[1] / "docs/performance.md",
        help=f"gets the tables between {START} and {END}; the chart goes beside it, as .svg",
    )
    args = parser.parse_args(arguments)
    try:
        results, page = Results([json.loads(file.read_text()) for file in args.files]), args.page.read_text()
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not any(map(results.lines, SUITES)):
        parser.error("the files have no GPU row with a peer's time")
    if not (old := re.search(f"{START}.*{END}", page, re.DOTALL)):
        parser.error(f"{args.page} needs the lines {START} and {END}")
    chart = args.page.with_suffix(".svg")
    draw(results, chart)
    args.page.write_text(page.replace(old[0], f"{START}\n\n{markdown(results, chart.name)}\n\n{END}"))


if __name__ == "__main__":
    main()
