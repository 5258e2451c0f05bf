import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from needs import need

import hipgraph as hg


class Flatc:
    """An independent reader and writer, given our schema."""

    schemas = Path(__file__).parents[2] / "schemas"

    def __init__(self, folder):
        self.folder = folder

    def decode(self, buffer):
        (self.folder / "ours.bin").write_bytes(buffer)
        # flatc 2.0 prints a union of structs only from a compiled schema.
        self._run("--binary", "--schema", "graph.fbs")
        self._run("--json", "--strict-json", "--defaults-json", "--raw-binary", "graph.bfbs", "--", "ours.bin")
        return json.loads((self.folder / "ours.json").read_bytes())

    def encode(self, document, schema="graph.fbs"):
        (self.folder / "theirs.json").write_text(json.dumps(document))
        self._run("--binary", schema, "theirs.json")
        return (self.folder / "theirs.bin").read_bytes()

    def _run(self, *arguments):
        arguments = [self.schemas / a if a.endswith(".fbs") else a for a in arguments]
        subprocess.run(["flatc", *arguments], cwd=self.folder, check=True, capture_output=True)


@pytest.fixture
def flatc(tmp_path):
    need(shutil.which("flatc"), "flatc is not installed")
    return Flatc(tmp_path)


@pytest.fixture(params=["binary", "json"])
def reload(request):
    """Serializes a graph and loads it again, in each format."""
    return lambda graph: hg.load(graph.to_binary() if request.param == "binary" else graph.to_json().encode())


@pytest.fixture
def every_op():
    """A graph with no constants that has each class of op."""
    g = hg.Graph("every op", io_data_type="float", preferred_engine="numpy")
    x = g.tensor((2, 3, 6, 6), (108, 1, 18, 3), "uint8", name="x", quantization=hg.Quantization(0.1, 7))
    y = g.conv_fprop(x, g.tensor((4, 3, 2, 2), name="w"), pre_padding=(1, 0), post_padding=(0, 1), dilation=1)
    per_channel = [g.tensor((1, 4, 1, 1), name=name) for name in ("mean", "variance", "scale", "bias")]
    y = g.batchnorm_inference_variance_ext(g.batchnorm_inference(y, *per_channel), *per_channel)
    y = g.max_unpool(*g.resample(y, "maxpool", 2, generate_index=True, index_mode="window"), 2)
    y = g.max_unpool(*g.resample(y, "maxpool", 2, generate_index=True), 2, output_dim=(5, 6))
    y = g.transpose(g.reshape(g.relu(y, upper_clip=6.1) * np.float16(0.5), (-1, 6)))
    y = g.gather(y, g.tensor((3,), data_type="int32", name="rows"), axis=-2)
    g.cos(g.concat([g.slice(g.pad(y, 1, 2, value=3), [1] * len(y.dim), [-2] * len(y.dim)), y])).set_output()
    g.take_along_axis(y, g.cast(y, "int32")).set_output()
    y = g.layernorm(y @ g.tensor((40, 5), name="m"), g.tensor((5,), name="gamma"), g.tensor((5,), name="beta"))[0]
    g.reduction(y, "max", axes=1).set_output().set_name("peak")
    g.gen_index(y, 1).set_output().set_name("columns")
    g.quantize(g.softmax(y, 0), hg.Quantization([0.5, 0.25, 0.1], [1, 2, -3], 0), "int8").set_output().set_name("out")
    for number, result in enumerate(training_and_attention(g)):
        result.set_output().set_name(f"more{number}")
    return g


def training_and_attention(g):
    def new(*dim, data_type=None):
        return g.tensor(dim, None, data_type, name=f"in{len(g.tensors)}")

    x, w, channels, row = new(2, 4, 6, 8), new(4, 4, 3, 3), new(1, 4, 1, 1), new(1, 1, 1, 8)
    yield g.conv_dgrad(x, w, 1, conv_mode="convolution")
    yield g.conv_wgrad(x, x, 1)
    y, mean, inv_variance, *running = g.batchnorm(
        x, channels, channels, running_mean=channels, running_variance=channels
    )
    yield from (*running, *g.batchnorm_backward(y, x, channels, mean, inv_variance))
    yield from g.layernorm_backward(y, x, row, epsilon=0.5)
    y, inv_rms = g.rmsnorm(x, row, row, forward_phase="training")
    yield from g.rmsnorm_backward(y, x, row, inv_rms, compute_dbias=True)
    for index_mode in ("flat", "window"):
        y, index = g.resample(x, "maxpool", 2, generate_index=True, index_mode=index_mode)
        yield g.resample_bwd(y, "maxpool", 2, index=index)
    options = {"bias": new(6, 6), "left_bound": 2, "use_causal_mask": True, "dropout_probability": 0.1, "seed": 7}
    o, stats = g.sdpa(x, x, x, generate_stats=True, sink_token=channels, **options)
    yield from g.sdpa_backward(x, x, x, o, x, stats, compute_dbias=True, **options)
    yield g.identity(g.block_scale_dequantize(*g.block_scale_quantize(x, 4, data_type="fp4_e2m1"), 4))
    tokens, offsets = new(1, 6, 8), new(2, 1, 1, data_type="int32")
    y = g.moe_grouped_matmul(tokens, new(2, 8, 3), offsets, new(1, 6, 1, data_type="int32"))
    yield g.moe_grouped_matmul_bwd(y, tokens, offsets)
