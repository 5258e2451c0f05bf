"""The table of results."""

import statistics

from benchmarks.rows import MEANS

PEERS = {
    "cuda": ["eager", "compile", "max-autotune", "xla", "cudnn-graph"],
    "cpu": ["eager", "compile", "onnxruntime", "openvino"],
}


class Report:
    def __init__(self, device: str, engines: list[str], peers: list[str]) -> None:
        self.device, self.engines, self.peers = device, engines, peers
        self.results: dict[str, dict] = {}
        self._unit, self._scale = ("us", 1e6) if device == "cuda" else ("ms", 1e3)
        self._timed = [*peers, *engines, *(f"{engine} plain" for engine in engines if device == "cuda")]

    @property
    def failed(self) -> bool:
        """Whether anything but a peer went wrong."""
        return not all(self._is_peer(who) for result in self.results.values() for who in result.get("problems", ()))

    def add(self, name: str, result: dict) -> str:
        """Completes a result with its floor and ratio, and returns its lines."""
        self.results[name] = result
        seconds, machine = result.get("seconds", {}), self.results.get("machine", {})
        if seconds and "cache_bytes" in machine:
            rate = machine["flop_per_second"].get(result["data_type"], float("inf"))
            uncached = result["bytes"] if result["bytes"] > machine["cache_bytes"] else 0
            result["floor"] = max(uncached / machine["bytes_per_second"], result["flop"] / rate) or None
        best = min((seconds[peer] for peer in self.peers if peer in seconds), default=None)
        if best and self.engines[0] in seconds:
            result["ratio"] = best / seconds[self.engines[0]]
        return self._lines(name)

    def header(self) -> str:
        return _line(f"row (times in {self._unit})", ["floor", *self._timed, "ratio", "error", "workspace MB"])

    def table(self) -> str:
        rows = [name for name, result in self.results.items() if "seconds" in result]
        lines = [self.header(), *map(self._lines, rows)] if rows else []
        for group, members in MEANS.items():
            if ratios := [ratio for row in members if (ratio := self.results.get(row.name, {}).get("ratio"))]:
                mean = statistics.geometric_mean(ratios)
                lines.append(f"geometric mean of {len(ratios)} {group} rows, best peer / {self.engines[0]}: {mean:.2f}")
        return "\n".join(lines + [self._lines(name) for name in self.results if name not in rows])

    def _is_peer(self, who: str) -> bool:
        return who.split()[0] in self.peers

    def _lines(self, name: str) -> str:
        result, lines = self.results[name], []
        if "hardware" in result:
            lines.append(result["hardware"])
            if rates := [
                f"{rate / 1e12:.3g} TFLOP/s {kind}" for kind, rate in result.get("flop_per_second", {}).items()
            ]:
                lines.append(f"floors from {result['bytes_per_second'] / 1e9:.0f} GB/s and {', '.join(rates)}")
            lines.append(", ".join(f"{package} {version}" for package, version in result["versions"].items()))
        elif "cost" in result:
            cost = result["cost"]
            lines.append(f"{name}: {cost:.2f} s" if cost > 0.01 else f"{name}: {cost * 1e6:.1f} us")
        elif "seconds" in result:
            ours, digits = self.engines[0], ".1f" if self.device == "cuda" else ".3f"
            times = [result.get("floor"), *map(result["seconds"].get, self._timed)]
            cells = [_cell(seconds, digits, self._scale) for seconds in times]
            cells += [_cell(result.get("ratio"), ".2f"), _cell(result["errors"].get(ours), ".0e")]
            lines.append(_line(name, [*cells, _cell(result["workspace"].get(ours), ".1f", 1e-6)]))
        for who, problem in result.get("problems", {}).items():
            lines.append(
                f"  {'note on' if self._is_peer(who) else 'FAILED'} {name}, {who}: {' '.join(problem.split())[:300]}"
            )
        return "\n".join(lines)


def _cell(value: float | None, digits: str, scale: float = 1) -> str:
    return "-" if value is None else format(value * scale, digits)


def _line(name: str, cells: list[str]) -> str:
    return f"{name:30}" + "".join(f" {cell:>12}" for cell in cells)
