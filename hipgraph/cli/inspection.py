"""The commands that run nothing."""

import json
from argparse import Namespace
from dataclasses import asdict

import hipgraph.runtime.discovery
from hipgraph.cli.files import is_onnx, load, write
from hipgraph.cli.terminal import say
from hipgraph.errors import FormatError
from hipgraph.graph.tensor import Tensor
from hipgraph.plugin import Knob
from hipgraph.runtime.discovery import EngineStatus, registry


def engines(args: Namespace) -> None:
    """List every engine with its devices and knobs, or the reason why it is unavailable."""
    found = hipgraph.runtime.discovery.engines()
    if args.json:
        records = [
            {
                "name": status.name,
                "id": status.id,
                "available": status.available,
                "devices": [{"id": device_id, "name": name} for device_id, name in _device_names(status).items()],
                "reason": status.reason,
                "knobs": [asdict(knob) | {"type": knob.type.__name__} for knob in status.knobs],
            }
            for status in found
        ]
        say(json.dumps(records, indent=2))
        return
    width = max((len(status.name) for status in found), default=0)
    for status in found:
        devices = (f"{device_id} ({name})" if name else device_id for device_id, name in _device_names(status).items())
        where = ", ".join(devices) if status.available else f"unavailable: {status.reason}"
        say(f"{status.name:{width}}  {where}")
        for knob in status.knobs:
            say(f"{'':{width}}    {_knob_line(knob)}")


def describe(args: Namespace) -> None:
    """Print hipDNN's one-line description of a graph, then its inputs and outputs as the file has them."""
    graph = load(args)
    say(graph.describe())
    for role, tensors in (("input ", graph.inputs), ("output", graph.outputs)):
        for tensor in tensors:
            say(f"{role} {_summary(tensor)}")


def validate(args: Namespace) -> None:
    """Check a graph against the rules of its ops."""
    say(f"valid: {load(args).validate().describe()}")


def convert(args: Namespace) -> None:
    """Rewrite a graph as JSON or as binary."""
    if is_onnx(args.target):
        raise FormatError(f"cannot write {args.target!r}: hipgraph reads ONNX, but writes only JSON and binary")
    load(args).save(args.target)


def draw(args: Namespace) -> None:
    """Draw a graph as SVG. With an engine or a device, build it and show its fused groups."""
    graph = load(args)
    picture = (graph.build(args.engine, args.device) if args.engine or args.device else graph)._repr_svg_()
    write(args.target, picture.encode())


def _device_names(status: EngineStatus) -> dict[str, str]:
    return {device.id: registry().engines[status.name].device_name(device) for device in status.devices}


def _knob_line(knob: Knob) -> str:
    head = f"knob {knob.id}={knob.default!r} ({knob.constraint}{'; deprecated' * knob.deprecated})"
    return f"{head}: {knob.description}" if knob.description else head


def _summary(tensor: Tensor) -> str:
    form = "passed by value" if tensor.is_pass_by_value else f"dims {list(tensor.dim)}, strides {list(tensor.stride)}"
    return f"{tensor.name!r} (uid {tensor.uid}): {tensor.data_type or 'no type'}, {form}"
