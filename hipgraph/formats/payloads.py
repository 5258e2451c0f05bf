"""The ops that hipDNN lacks, as the id and data of its custom op.

Saved files depend on all that is here. A new field must be OMITTED, and mean by its absence what older files
meant. Any other change needs a new version, with the reader of the old one kept.
"""

from hipgraph import ops
from hipgraph.errors import FormatError, NotSupportedError
from hipgraph.formats import json_dialect
from hipgraph.formats.schema import BOOL, FLOAT, LONG, Field, Record, Rule, Table, Vector, shown
from hipgraph.formats.tables import GENERATE_INDEX, PER_AXIS, POOLING, WINDOW, enum_of

VERSION = 1

_INDEX_MODE = Field("index_mode", enum_of(ops.IndexMode, "NOT_SET"))
_AXIS = Field("axis", LONG)
_QUANTIZATION = Table(
    "Quantization",
    Field("scale", Vector(FLOAT)),
    Field("zero_point", Vector(LONG)),
    Field("axis", LONG, Rule.OMITTED, optional=True),
)
# hipDNN's tensors have no field for Tensor.quantization. This says that the node's integer tensor has the node's.
TENSOR_IS_QUANTIZED = "tensor_is_quantized"
_AFFINE = Field("quantization", _QUANTIZATION), Field(TENSOR_IS_QUANTIZED, BOOL)

# A table's name is the custom op's id.
PAYLOADS: dict[type[ops.Op], Table] = {
    ops.MaxUnpool: Table(
        "hipgraph.max_unpool",
        *WINDOW,
        _INDEX_MODE,
        Field("output_dim", PER_AXIS, Rule.OMITTED),
        Field("index_plane", PER_AXIS, Rule.OMITTED),
    ),
    ops.ResampleFwd: Table("hipgraph.resample", *POOLING, GENERATE_INDEX, _INDEX_MODE),
    ops.ResampleBwd: Table("hipgraph.resample_bwd", *POOLING, _INDEX_MODE),
    ops.Quantize: Table("hipgraph.quantize", *_AFFINE),
    ops.Dequantize: Table("hipgraph.dequantize", *_AFFINE),
    ops.Reshape: Table("hipgraph.reshape", Field("dim", PER_AXIS)),
    ops.Transpose: Table("hipgraph.transpose", Field("permutation", PER_AXIS)),
    ops.Gather: Table("hipgraph.gather", _AXIS),
    ops.TakeAlongAxis: Table("hipgraph.take_along_axis", _AXIS),
    ops.Slice: Table("hipgraph.slice", *(Field(name, PER_AXIS) for name in ("start", "stop", "step"))),
    ops.Pad: Table(
        "hipgraph.pad",
        *(Field(name, PER_AXIS) for name in ("before", "after", "interior")),
        Field("mode", enum_of(ops.PadMode, "NOT_SET")),
    ),
    ops.Concat: Table("hipgraph.concat", _AXIS),
    ops.Math: Table("hipgraph.math", Field("function", enum_of(ops.Function, "NOT_SET"))),
    ops.Softmax: Table("hipgraph.softmax", _AXIS),
}


def write(table: Table, record: Record) -> bytes:
    return json_dialect.serialize(_document(table, record))


def parse(payload: bytes, newest: int, reader: str, table: Table | None = None) -> Record:
    """The object in a payload of ours or a vendor's, if its version is one that `reader` knows."""
    document: Record = json_dialect.parse(payload, table)
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise FormatError("it is not an object with a version")
    if version > newest:
        raise NotSupportedError(f"it has version {shown(version)}, and {reader} reads up to {newest}", "NOT_SUPPORTED")
    return document


def read(table: Table, payload: bytes) -> Record:
    document = parse(payload, VERSION, "this release of hipgraph", table)
    record = json_dialect.decode(table, document)
    # The dialect forgives much. Here a key that is passed over could change the results.
    expected = _document(table, record)
    for key, value in document.items():
        if key not in expected or value != expected[key]:
            raise FormatError(f"key {shown(key)} is unknown, or its value is not one that hipgraph writes")
    return record


def _document(table: Table, record: Record) -> Record:
    return json_dialect.encode(table, record) | {"version": VERSION}
