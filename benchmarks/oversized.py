"""Files that pass a limit as late as they can. Each is made from the limits in force, so tests can lower those."""

import json
import struct

import numpy as np

import hipgraph as hg
from hipgraph.formats import limits

HEAD = b'{"name":"","compute_data_type":"float","intermediate_data_type":"float","io_data_type":"float",'


def words(*numbers):
    return struct.pack(f"<{len(numbers)}i", *numbers)


def halves(*numbers):
    return struct.pack(f"<{len(numbers)}H", *numbers) + bytes(len(numbers) % 2 * 2)


def binary(slot, count, entry, last=None):
    """A graph whose list in `slot` points `count` times at the table `entry`, or the final time at `last`.

    A table is its vtable, and its body with all that the body points to.
    """
    vtable = halves(6 + 2 * slot, 8, *[0] * slot, 4)
    head = words(4 + len(vtable)) + vtable + words(len(vtable), 4, count)
    offsets = 4 * np.arange(count, 0, -1, dtype="<u4") + len(entry[0])
    if last:
        offsets[-1] = 4 + sum(map(len, entry)) + len(last[0])
    return b"".join([head, offsets.tobytes(), *entry, *(last or ())])


def holding(slot, contents):
    """A table with one field, which points to `contents`."""
    vtable = halves(6 + 2 * slot, 8, *[0] * slot, 4)
    return vtable, words(len(vtable), 4) + contents


def longs(count):
    return words(count) + bytes(8 * count)


def filled(start, item, end):
    """JSON as large as a file may be."""
    return start + item * ((limits.FILE_BYTES - len(start) - len(end)) // len(item)) + end


def real_json(last_dims):
    g = hg.Graph()
    g.relu(g.tensor((8, 64, 56, 56), data_type="float"))
    document = json.loads(g.to_json())
    tensor = json.dumps(document["tensors"][0], separators=(",", ":")).encode()
    return filled(HEAD + b'"nodes":[],"tensors":[', tensor + b",", b'{"dims":%a}]}' % ([1] * last_dims))


def ports():
    """Custom ops that share one long list of inputs."""
    vtable, (inner, body) = halves(12, 12, 0, 0, 8, 4), holding(1, longs(2**16))
    return binary(5, 2**5, (vtable, words(len(vtable), 8 + len(inner), 16) + inner + body))


TENSOR, NAME, DIMS = 4, 1, 4
GRAPHS = {
    "size": (lambda: bytes(limits.FILE_BYTES + 1), "takes .* bytes"),
    "binary nodes": (lambda: binary(5, limits.NODES + 1, holding(0, words(0, 0))), "nodes: it has"),
    "binary tensors": (lambda: binary(TENSOR, limits.TENSORS + 1, holding(DIMS, longs(1))), "tensors: it has"),
    "binary rank": (
        lambda: binary(TENSOR, limits.TENSORS, holding(DIMS, longs(4)), holding(DIMS, longs(limits.RANK + 1))),
        "dims: it has 33 entries",
    ),
    "binary shared name": (lambda: binary(TENSOR, 2**16, holding(NAME, words(2**16) + bytes(2**16 + 4))), "decode to"),
    "binary shared dims": (lambda: binary(TENSOR, limits.TENSORS, holding(DIMS, longs(limits.RANK))), "decode to"),
    "binary shared ports": (ports, "input_tensor_uids: .* decode to"),
    "JSON nodes": (lambda: HEAD + b'"tensors":[],"nodes":[' + b"{}," * limits.NODES + b"{}]}", "nodes: it has"),
    "JSON tensors": (lambda: HEAD + b'"nodes":[],"tensors":[' + b"{}," * limits.TENSORS + b"{}]}", "tensors: it has"),
    "JSON rank": (lambda: real_json(limits.RANK + 1), "dims: it has 33 entries"),
    "JSON endless dims": (lambda: filled(HEAD + b'"tensors":[{"dims":[', b"1,", b"1]}]}"), "dims: it has"),
    "JSON nesting": (lambda: filled(b"", b"[", b""), "nested too deeply"),
    "JSON objects": (lambda: filled(b"[", b"{},", b"{}]"), "decode to"),
}


def model(body, functions="", x="2", **weights):
    import onnx.parser

    header = f'<ir_version: 10, opset_import: ["": 18, "own": 1]> model (float[{x}] x) => (float[] y)'
    made = onnx.parser.parse_model(f"{header} {{ {body} }} {functions}")
    made.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    return made


def functions(count, calls):
    """Each calls the next so many times."""
    head = '<domain: "own", opset_import: ["": 18, "own": 1]>'
    bodies = [f"y = own.f{number + 1}(x) " * calls for number in range(count)] + ["y = Neg(x)"]
    return model("y = own.f0(x)", " ".join(f"{head} f{n} (x) => (y) {{ {body} }}" for n, body in enumerate(bodies)))


def loops(depth):
    body = "y = Neg(x)"
    for _ in range(depth):
        body = f'y = Loop<body = b (i, go, x) => (go, y) {{ {body} }}>(turns, "", x)'
    return model(body, turns=100)


def entries(holder):
    from hipgraph.onnx.limits import ENTRIES

    made = loops(1)
    holder(made).MergeFromString(b"\x0a\x00" * max(ENTRIES, 2**16))  # empty nodes
    return made


def overlapping_weights():
    """Each is most of the model's own file."""
    made = model("y = Neg(x)")
    made.doc_string = " " * 2**20
    for number in range(1000):
        weight = made.graph.initializer.add(name=f"w{number}", dims=[2**19], data_type=2, data_location=1)
        for key, value in {"location": "model.onnx", "offset": number, "length": 2**19}.items():
            weight.external_data.add(key=key, value=str(value))
    return made


def sparse():
    import onnx

    made, values = model("y = Add(x, w)"), onnx.numpy_helper.from_array(np.float32([1]), "w")
    made.graph.sparse_initializer.add(values=values, indices=onnx.numpy_helper.from_array(np.array([0])), dims=[2**31])
    return made


LARGE = {"large": [2**31], "start": 0, "stop": 2**31, "step": 1}
MODELS = {  # each is saved as model.onnx
    "ONNX nodes": (lambda: entries(lambda made: made.graph), "other entries"),
    "ONNX nodes in a subgraph": (lambda: entries(lambda made: made.graph.node[0].attribute[0].g), "other entries"),
    "ONNX rank": (lambda: model("y = Neg(x)", x=",".join("9" * 5000)), "rank 5000"),
    "ONNX nesting": (lambda: functions(60, 1), "nested more than 50 deep"),
    "ONNX functions": (lambda: functions(40, 2), "inlined and unrolled"),
    "ONNX loops": (lambda: loops(4), "inlined and unrolled"),
    "ONNX overlapping weights": (overlapping_weights, "32 times over"),
    "ONNX sparse weight": (sparse, "a constant of shape"),
    "ONNX fill": (lambda: model("y = ConstantOfShape(large)", **LARGE), "ConstantOfShape 'y': a constant of shape"),
    "ONNX range": (lambda: model("y = Range(start, stop, step)", **LARGE), "a constant of shape"),
    "ONNX folding": (lambda: model("y = Add(a, b)", a=np.ones((2**16, 1)), b=np.ones(2**15)), "a constant of shape"),
    "ONNX mask": (lambda: model("y = Trilu(x)", x=f"1,{2**31}"), "a constant of shape"),
}
