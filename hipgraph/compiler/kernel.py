"""A generated kernel, with all that a provider needs to compile and launch it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Expr, Stage, Type
from hipgraph.graph.tensor import Scalar
from hipgraph.plugin import Arguments, Launcher, Step, TensorInfo


@dataclass(frozen=True, eq=False)
class Kernel:
    """Its parameters are a pointer for each of `tensors`, then each of `params`."""

    name: str  # made of op names alone: no text of the user's reaches source code
    source: str
    stage: Stage
    tensors: Sequence[TensorInfo]
    params: Sequence[Expr]  # an index is passed as a 64-bit integer, any other in its own type
    groups: Expr  # along one dimension
    threads: int  # in each group
    schedule: str  # for people
    definitions: Sequence[str] = ()  # what `source` has before the function itself, each ending in a newline there
    local_bytes: int = 0  # that it declares

    def group_count(self, arguments: Arguments) -> int:
        sizes = [e for e in ir.postorder([self.groups]) if e.op == "param"]
        return ir.value_at(self.groups, {size: int(_value(size, arguments)) for size in sizes})

    def packed_params(self, arguments: Arguments) -> list[bytes]:
        return [param.type.storage.numpy.type(_value(param, arguments)).tobytes() for param in self.params]

    def reused_for(self, stage: Stage) -> "Kernel":
        """The same code for another stage of the same form."""
        own = [buffer.tensor for buffer in stage.buffers]
        return replace(self, stage=stage, tensors=[*own, *self.tensors[len(own) :]])

    def step(self, work: object, launcher: Launcher) -> Step:
        written = [buffer.tensor for buffer in self.stage.writes]
        reads = [tensor for tensor in self.tensors if tensor not in written]
        if self.stage.scatters:
            reads += [store.buffer.tensor for store in self.stage.stores if store.writes is not ir.Writes.ALL]
        nodes = ", ".join([repr(node.name) for node in self.stage.nodes])
        return Step(
            f"kernel {self.name} ({self.schedule}) for {nodes}", reads, written, work, launcher, self.stage.nodes
        )


def _value(param: Expr, arguments: Arguments) -> Scalar:
    slot: int = param.attr[0]
    return arguments[slot] // int(param.attr[1]) if param.type is Type.INDEX else arguments[slot]


def kernel_name(stage: Stage) -> str:
    """Named after the op that shapes its loops."""
    methods = {node.op.method: None for node in stage.nodes}
    minor = ("pointwise", "reshape", "transpose", "slice", "pad", "concat", "quantize", "dequantize")
    return "hg_" + min(methods, key=lambda method: minor.index(method) if method in minor else -1)


def parameters(stage: Stage) -> dict[Buffer, str]:
    """The name of each buffer in source code."""
    return {buffer: f"b{number}" for number, buffer in enumerate(stage.buffers)}
