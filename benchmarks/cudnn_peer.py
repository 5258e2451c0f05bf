"""A forward convolution with its epilogue, or attention, as one graph of cuDNN's frontend.

Unlike the engine `cudnn`, this peer may use any plan that gives a right result, and takes the fastest.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

import cudnn
import torch

from benchmarks import timing
from benchmarks.layers import NotWrittenError, padding
from hipgraph.plugin import layout

_MOST_PLANS = 24
_FIRST_UID = 1000  # above those that the frontend hands out
_TYPES = {"float16": cudnn.data_type.HALF, "bfloat16": cudnn.data_type.BFLOAT16}


@dataclass
class _Value:
    net: "CudnnLayers"
    tensor: object
    dim: tuple[int, ...]

    def __add__(self, other):
        return self.net.result(self.net.graph.add(a=self.tensor, b=other.tensor), self.dim)


class CudnnLayers:
    """Methods of `layers.GraphLayers`, which add to `graph`."""

    def __init__(self, graph, case) -> None:
        self.graph, self.addresses = graph, {}
        self._weights, self._type = iter(case.peer_weights), _TYPES[case.row.data_type]
        self._order = layout.channels_last_order(4) if case.row.channels_last else None

    def __getattr__(self, layer):
        raise NotWrittenError(f"{layer} is not written for cuDNN")

    def conv(self, x, channels, size, stride=1, groups=1, bias=True):
        w, pad = self.input(next(self._weights)), padding(size)
        settings = {"padding": [pad] * 2, "stride": [stride] * 2, "dilation": [1, 1]}
        plane = [(extent + 2 * pad - size) // stride + 1 for extent in x.dim[2:]]
        y = self.result(
            self.graph.conv_fprop(image=x.tensor, weight=w.tensor, **settings), (x.dim[0], channels, *plane)
        )
        return y + self.input(next(self._weights).view(1, -1, 1, 1)) if bias else y

    def relu(self, x):
        return self.result(self.graph.relu(input=x.tensor), x.dim)

    def relu6(self, x):
        return self.result(self.graph.relu(input=x.tensor, lower_clip=0.0, upper_clip=6.0), x.dim)

    def attention(self, q, k, v, causal):
        settings = {"attn_scale": 1 / math.sqrt(q.dim[-1]), "diagonal_band_right_bound": 0 if causal else None}
        o, _ = self.graph.sdpa(q=q.tensor, k=k.tensor, v=v.tensor, generate_stats=False, **settings)
        return self.result(o, q.dim)

    def input(self, array) -> _Value:
        dim, stride = map(list, layout.packed(tuple(array.shape), self._order))
        return _Value(self, self.graph.tensor(dim, stride, self._type, uid=self._bind(array)), tuple(dim))

    def output(self, value: _Value, array) -> None:
        value.tensor.set_uid(self._bind(array)).set_data_type(self._type).set_output(True)

    def result(self, tensor, dim) -> _Value:
        tensor.set_dim(list(dim)).set_stride(list(layout.packed(dim, self._order).stride))
        return _Value(self, tensor.set_data_type(cudnn.data_type.FLOAT), dim)

    def _bind(self, array) -> int:
        uid = _FIRST_UID + len(self.addresses)
        self.addresses[uid] = array.data_ptr()
        return uid


def described(case, handle) -> CudnnLayers:
    if case.row.data_type not in _TYPES or not case.flop or any(x.ndim != 4 for x in case.inputs):
        raise NotWrittenError("it is no 16-bit convolution or attention")
    wide = cudnn.data_type.FLOAT
    net = CudnnLayers(cudnn.pygraph(handle=handle, intermediate_data_type=wide, compute_data_type=wide), case)
    (y,) = case.row.results(net, *map(net.input, case.inputs))
    net.output(y, *case.outputs)
    return net


def plans(case) -> list:
    """A call for each of the first plans in cuDNN's ranking, already compiled."""
    handle = cudnn.create_handle()
    net = described(case, handle)
    graph = net.graph
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.check_support()
    # The frontend's own Python engines need another toolchain.
    ranked = (n for n in range(graph.get_execution_plan_count()) if graph.select_plan(n).selected_engine is None)
    sizes = {}
    for number in islice(ranked, _MOST_PLANS):
        with suppress(cudnn.cudnnGraphNotSupportedError, RuntimeError):
            graph.build_plan_at_index(number)
            sizes[number] = graph.get_workspace_size_plan_at_index(number)
    workspace = torch.empty(max([1, *sizes.values()]), dtype=torch.uint8, device=case.device)

    def call(number):
        cudnn.set_stream(handle, torch.cuda.current_stream().cuda_stream)
        graph.execute_plan_at_index(dict(net.addresses), workspace.data_ptr(), number, handle)
        return case.outputs

    return [partial(call, number) for number in sizes]


def fastest(calls, case):
    """Of those that are right. It needs the GPU to itself."""
    batches, problem = {}, "none could be built"
    for call in calls:
        try:
            batch = timing.captured(call)
            case.poison()
            case.check(batch.run())
            batches[call] = batch
        except Exception as error:
            problem = error
    if not batches:
        raise RuntimeError(f"cuDNN has no plan that works: {problem}")
    seconds = timing.medians(batches, rounds=2)
    return min(seconds, key=seconds.get)
