"""RNN, GRU and LSTM, unrolled over their steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hipgraph.errors import InvalidGraphError
from hipgraph.onnx import views
from hipgraph.onnx.operators.control import LONGEST_LOOP, stack
from hipgraph.onnx.operators.products import matmul
from hipgraph.onnx.operators.registry import converts, one_of, require
from hipgraph.onnx.values import Value, cast, filled, known, pointwise, select, widened

_DIRECTIONS = {"forward": (1,), "reverse": (-1,), "bidirectional": (1, -1)}
Names = Sequence[str] | None
Step = Callable[["_Cell", Value, list[Value]], list[Value]]  # from the input's share of the gates, and the state


@dataclass(frozen=True)
class _Cell:
    """The weights of one direction, with the gates side by side on the last axis."""

    place: int
    size: int
    recurrence: Value
    bias: Value
    activations: Sequence[str]
    clip: float | None

    def gates(self, x: Value) -> list[Value]:
        if x.shape[-1] > 4 * self.size:
            raise InvalidGraphError(f"{x.shape[-1]} columns are too many for a hidden_size of {self.size}")
        return [views.cut(x, {x.rank - 1: slice(at, at + self.size)}) for at in range(0, x.shape[-1], self.size)]

    def recur(self, h: Value) -> Value:
        return matmul(h, self.recurrence) + self.bias

    def activate(self, which: int, x: Value) -> Value:
        x = x if self.clip is None else pointwise("relu", x, lower_clip=-self.clip, upper_clip=self.clip)
        return pointwise(self.activations[which].lower(), x)


@dataclass(frozen=True)
class _Layer:
    direction: str
    layout: int
    hidden_size: int | None
    activations: Names
    clip: float | None

    def run(
        self,
        step: Step,
        defaults: list[str],
        operands: tuple[Value, Value, Value, Value | None, Value | None],
        *initial: Value | None,
    ) -> list[Value]:
        """The hidden state of each step, and then the last of each state."""
        (x, w, r, b, lengths), size = operands, operands[2].shape[-1]
        ways, count = _DIRECTIONS[one_of("direction", self.direction, *_DIRECTIONS)], len(defaults)
        names = [one_of("activations", n, "Relu", "Sigmoid", "Tanh") for n in self.activations or defaults * len(ways)]
        if self.hidden_size not in (None, size) or r.shape[0] != len(ways):
            raise InvalidGraphError(f"R {list(r.shape)} does not fit hidden_size and direction")
        source, traces, finals = self._flipped(widened(x)), [], []
        turns, batch, _ = source.shape
        require(turns <= LONGEST_LOOP, f"a sequence of more than {LONGEST_LOOP} steps")
        lengths = None if not lengths or (lengths.is_known and (lengths.constant() == turns).all()) else lengths
        zeros = filled((len(ways), batch, size), 0, source.dtype)
        biases = views.reshape(b or filled((len(ways), 2 * w.shape[1]), 0, x.dtype), (len(ways), 2, -1))
        for place, way in enumerate(ways):
            own_bias, bias = (_entry(_entry(biases, place), half) for half in (0, 1))
            cell = _Cell(place, size, views.swapped(_entry(r, place)), bias, names[place * count :], self.clip)
            shares = matmul(source, views.swapped(_entry(w, place))) + own_bias
            state, trace = [_entry(self._flipped(given) if given else zeros, place) for given in initial], []
            for turn in range(turns)[::way]:
                new = step(cell, _entry(shares, turn), state)
                trace.append(new[0])
                if lengths:
                    is_live = views.along(lengths, 0, 2) > turn
                    new, trace[-1] = (
                        [select(is_live, *pair) for pair in zip(new, state, strict=True)],
                        select(is_live, new[0], 0),
                    )
                state = new
            traces.append(stack(trace[::way]))
            finals.append(state)
        y = views.transpose(stack(traces, 1), (2, 0, 1, 3) if self.layout else range(4))
        return [cast(v, x.dtype) for v in (y, *(self._flipped(stack(last)) for last in zip(*finals, strict=True)))]

    def _flipped(self, x: Value) -> Value:
        """Layout 1 has the batch first."""
        return views.transpose(x, (1, 0, 2)) if one_of("layout", self.layout, 0, 1) else x


def _entry(x: Value, place: int) -> Value:
    return widened(views.take(x, known(place), 0))


@converts("RNN")
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    direction: str,
    layout: int = 0,
    hidden_size: int | None = None,
    activations: Names = None,
    clip: float | None = None,
) -> list[Value]:
    def step(cell: _Cell, share: Value, state: list[Value]) -> list[Value]:
        return [cell.activate(0, share + cell.recur(state[0]))]

    return _Layer(direction, layout, hidden_size, activations, clip).run(step, ["Tanh"], (x, w, r, b, lengths), h)


@converts("GRU")
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    direction: str,
    linear_before_reset: int,
    layout: int = 0,
    hidden_size: int | None = None,
    activations: Names = None,
    clip: float | None = None,
) -> list[Value]:
    def step(cell: _Cell, share: Value, state: list[Value]) -> list[Value]:
        (old,), own = state, cell.gates(share)
        *carried, kept = cell.gates(cell.recur(old))
        update, reset = (cell.activate(0, a + b) for a, b in zip(own[:2], carried, strict=True))
        if linear_before_reset:
            kept = reset * kept
        else:
            kept = matmul(reset * old, cell.gates(cell.recurrence)[2]) + cell.gates(cell.bias)[2]
        return [pointwise("sub", 1, update) * cell.activate(1, own[2] + kept) + update * old]

    layer = _Layer(direction, layout, hidden_size, activations, clip)
    return layer.run(step, ["Sigmoid", "Tanh"], (x, w, r, b, lengths), h)


@converts("LSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    direction: str,
    input_forget: int,
    layout: int = 0,
    hidden_size: int | None = None,
    activations: Names = None,
    clip: float | None = None,
) -> list[Value]:
    one_of("input_forget", input_forget, 0)

    def step(cell: _Cell, share: Value, state: list[Value]) -> list[Value]:
        *gates, fresh = cell.gates(share + cell.recur(state[0]))

        def gate(which: int, memory: Value) -> Value:
            seen = peepholes and cell.gates(_entry(peepholes, cell.place))[which] * memory
            return cell.activate(0, gates[which] + seen if seen else gates[which])

        memory = gate(2, state[1]) * state[1] + gate(0, state[1]) * cell.activate(1, fresh)
        return [gate(1, memory) * pointwise(cell.activations[2].lower(), memory), memory]

    layer = _Layer(direction, layout, hidden_size, activations, clip)
    return layer.run(step, ["Sigmoid", "Tanh", "Tanh"], (x, w, r, b, lengths), h, c)
