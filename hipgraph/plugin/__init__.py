"""All that a provider imports, beside `hipgraph.ops` and, if it generates kernels, `hipgraph.compiler`."""

from hipgraph.graph import layout
from hipgraph.graph.data_type import STANDARD_TYPES, DataType
from hipgraph.plugin.arrays import SMALL_TYPES, ArrayForm, ArrayKind
from hipgraph.plugin.device import HOST, Bytes, Device, Region, raw_bytes
from hipgraph.plugin.engine import Engine, Support
from hipgraph.plugin.hooks import API_VERSION, hookimpl
from hipgraph.plugin.knob import WORKSPACE_SIZE_LIMIT, Knob, KnobValue
from hipgraph.plugin.step import Arguments, Launcher, Memory, Runner, Step, Stream
from hipgraph.plugin.view import GraphView, NodeInfo, Size, Sizes, TensorInfo

__all__ = [
    "API_VERSION",
    "HOST",
    "SMALL_TYPES",
    "STANDARD_TYPES",
    "WORKSPACE_SIZE_LIMIT",
    "Arguments",
    "ArrayForm",
    "ArrayKind",
    "Bytes",
    "DataType",
    "Device",
    "Engine",
    "GraphView",
    "Knob",
    "KnobValue",
    "Launcher",
    "Memory",
    "NodeInfo",
    "Region",
    "Runner",
    "Size",
    "Sizes",
    "Step",
    "Stream",
    "Support",
    "TensorInfo",
    "hookimpl",
    "layout",
    "raw_bytes",
]
