"""The provider for CUDA and ROCm. CuPy is imported only when its devices are asked for."""

from collections.abc import Sequence
from dataclasses import replace

from hipgraph import compiler
from hipgraph.plugin import ArrayKind, DataType, Device, Engine, GraphView, Knob, NodeInfo, Step, Support, hookimpl
from hipgraph_cupy.arrays import CupyArrays
from hipgraph_cupy.branches import keeping_bytes
from hipgraph_cupy.tiles import TILE_CHANGES

HIPGRAPH_API_VERSION = 1


class CupyEngine(Engine):
    name = "cupy"
    attribute_types = compiler.ATTRIBUTE_TYPES
    device_families = ("cuda", "rocm")
    data_types = frozenset(DataType)
    takes_size_arguments = True
    knobs = (
        Knob("cupy.tf32", 0, "Lets NVIDIA's tensor cores round float32 operands to TF32", choices=(0, 1)),
        Knob(
            "cupy.tile",
            "default",
            "How the tile of a dense contraction or a window differs from the one that its size suggests",
            choices=("default", *TILE_CHANGES),
            trials=tuple(TILE_CHANGES),
        ),
        Knob(
            "cupy.window",
            "auto",
            "When a 16-bit convolution gets the window kernel, if that can run it",
            choices=("auto", "always", "never"),
            trials=("always", "never"),
        ),
        Knob(
            "cupy.pipeline",
            "auto",
            "When a 16-bit matrix product or attention gets a pipelined kernel, if that can run it",
            choices=("auto", "always", "never"),
            trials=("always", "never"),
        ),
    )

    def devices(self) -> Sequence[Device]:
        from hipgraph_cupy.device import devices

        return devices()

    def library_versions(self) -> object:
        from hipgraph_cupy.device import library_versions

        return library_versions()

    def support(self, node: NodeInfo, graph: GraphView, device: Device) -> Support:
        return Support.yes(rank=100)

    def build(self, part: GraphView, device: Device) -> Sequence[Step]:
        from hipgraph_cupy.device import GpuDevice

        assert isinstance(device, GpuDevice)
        tf32, tile, window, pipeline = (part.knobs[f"cupy.{name}"] for name in ("tf32", "tile", "window", "pipeline"))
        gpu = replace(device.gpu, allows_tf32=bool(tf32), tile_change=tile, window_use=window, pipeline_use=pipeline)
        steps = [program.kernel.step(device.load(program), device.launcher) for program in gpu.compile(part)]
        return keeping_bytes(steps) if device.replays else steps


@hookimpl
def hipgraph_engines() -> Sequence[Engine]:
    return [CupyEngine()]


@hookimpl
def hipgraph_array_kinds() -> Sequence[ArrayKind]:
    return [CupyArrays()]
