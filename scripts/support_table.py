"""Prints docs/support.md from the answers of the installed engines. It needs OpenCL on the CPU, and no GPU.

python scripts/support_table.py > docs/support.md
"""

from contextlib import suppress

import hipgraph as hg
from hipgraph.plugin import HOST, SMALL_TYPES, DataType, GraphView
from hipgraph.runtime.discovery import registry
from hipgraph.runtime.knobs import seen_by
from hipgraph.runtime.support import Candidate, ask

ENGINES = ("numpy", "opencl", "cupy")
X, CHANNELS, ROW, TOKENS = (2, 4, 4, 4), (1, 4, 1, 1), (1, 1, 1, 4), (1, 4, 4)
QUANTIZATION = hg.Quantization(0.5)

# `t` makes a tensor of the type that is being tried, `f` one of float32 and `i` one of int32.
SAMPLES = [
    lambda g, t, f, i: g.add(t(X), t(X)),
    lambda g, t, f, i: g.conv_fprop(t(X), t(X)),
    lambda g, t, f, i: g.conv_dgrad(t(X), t((4, 4, 1, 1))),
    lambda g, t, f, i: g.conv_wgrad(t(X), t(X)),
    lambda g, t, f, i: g.matmul(t(X), t(X)),
    lambda g, t, f, i: g.moe_grouped_matmul(t(TOKENS), t((2, 4, 4)), i((2, 1, 1))),
    lambda g, t, f, i: g.moe_grouped_matmul_bwd(t(TOKENS), t(TOKENS), i((2, 1, 1))),
    lambda g, t, f, i: g.reduction(t(X), "add", 1),
    lambda g, t, f, i: g.max_pool(t(X), 2),
    lambda g, t, f, i: g.resample_bwd(t(X), "maxpool", 2, index=i(X), output_dim=8),
    lambda g, t, f, i: g.max_unpool(t(X), i(X), 2, output_dim=8),
    lambda g, t, f, i: g.batchnorm_inference(t(X), *[f(CHANNELS)] * 4),
    lambda g, t, f, i: g.batchnorm_inference_variance_ext(t(X), *[f(CHANNELS)] * 4),
    lambda g, t, f, i: g.batchnorm(t(X), f(CHANNELS), f(CHANNELS)),
    lambda g, t, f, i: g.batchnorm_backward(t(X), t(X), f(CHANNELS)),
    lambda g, t, f, i: g.layernorm(t(X), f(ROW), f(ROW)),
    lambda g, t, f, i: g.layernorm_backward(t(X), t(X), f(ROW)),
    lambda g, t, f, i: g.rmsnorm(t(X), f(ROW)),
    lambda g, t, f, i: g.rmsnorm_backward(t(X), t(X), f(ROW), f((2, 4, 4, 1))),
    lambda g, t, f, i: g.softmax(t(X)),
    lambda g, t, f, i: g.sdpa(*[t(X)] * 3),
    lambda g, t, f, i: g.sdpa_backward(*[t(X)] * 5, f((2, 4, 4, 1))),
    lambda g, t, f, i: g.quantize(f(X), QUANTIZATION, t(X).data_type),
    lambda g, t, f, i: g.dequantize(t(X), QUANTIZATION),
    lambda g, t, f, i: g.block_scale_quantize(f(X), 4, data_type=t(X).data_type),
    lambda g, t, f, i: g.block_scale_dequantize(t(X), f((2, 4, 4, 1)), 4),
    lambda g, t, f, i: g.reshape(t(X), (-1,)),
    lambda g, t, f, i: g.transpose(t(X)),
    lambda g, t, f, i: g.gather(t(X), i((3,))),
    lambda g, t, f, i: g.take_along_axis(t(X), i(X)),
    lambda g, t, f, i: g.slice(t(X), [1] * 4, [2] * 4),
    lambda g, t, f, i: g.pad(t(X), 1, 1),
    lambda g, t, f, i: g.concat([t(X), t(X)]),
    lambda g, t, f, i: g.fmod(t(X), t(X)),
    lambda g, t, f, i: g.custom_op("vendor.op", [t(X)])[0].set_dim(X),
]

PAGE = """# Supported ops and types

Each cell lists the types for which an engine accepts one small node of that op. The type is that of the main
operands, or of the stored values for the four quantization ops; parameters are `float` and indices `int32`. For a
graph of your own, `g.check_support()` gives each engine's answer and reason.

{table}

"All" is these two sets, of which the second takes one byte for each element:

- {standard}
- {small}

`opencl` answered for a CPU device. It declines `double` on a device without double precision, and any tensor larger
than the device's largest buffer. `cupy` answers alike for every GPU. A custom op runs on the engine of the provider
that claims its id. No engine takes a node that has a field of unknown meaning; see the [op reference](ops.md).

This page is generated from the engines' answers by `python scripts/support_table.py > docs/support.md`, and a test
checks that it is current.
"""


def views(sample):
    """The sample's graph in each type for which it is valid."""
    for data_type in DataType:
        g = hg.Graph()
        makers = [lambda dim, g=g, kind=kind: g.tensor(dim, None, kind) for kind in (data_type, "float", "int32")]
        with suppress(hg.InvalidGraphError):
            sample(g, *makers)
            yield data_type, GraphView.of(g)


def names(types):
    return ", ".join(f"`{data_type}`" for data_type in DataType if data_type in types)


def cell(accepted):
    declined = set(DataType) - accepted
    if len(accepted) <= len(declined):
        return names(accepted) or "none"
    return f"all but {names(declined)}" if declined else "all"


def page():
    lines = ["| Op | " + " | ".join(f"`{name}`" for name in ENGINES) + " |", "|---" * (1 + len(ENGINES)) + "|"]
    for sample in SAMPLES:
        graphs = dict(views(sample))
        cells = [f"`{next(iter(graphs.values())).nodes[0].op.method}`"]
        for engine in (registry().engines[name] for name in ENGINES):
            candidate = Candidate(engine, HOST)
            cells.append(cell({t for t, v in graphs.items() if ask(candidate, v.nodes[0], seen_by(engine, v))}))
        lines.append(f"| {' | '.join(cells)} |")
    return PAGE.format(table="\n".join(lines), standard=names(set(DataType) - SMALL_TYPES), small=names(SMALL_TYPES))


if __name__ == "__main__":
    print(page(), end="")
