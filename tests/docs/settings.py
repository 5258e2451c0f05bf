"""What each page takes for granted: the reader's arrays, graph, model and hardware."""

from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from docs.manual import ROOT
from needs import need, need_module

import hipgraph as hg
from hipgraph.plugin import Step, hookimpl
from hipgraph.reference.engine import NumpyEngine
from hipgraph.runtime.discovery import provider_registered

# The printed text, and what the tests run in its place.
SWAPS = {
    "opencl:0:1": "opencl:0:0",
    "opencl:nvidia:4090": "opencl:portable:0",
    "conformance --engine numpy": "conformance --engine numpy -k pool-2x2",  # tests/ops runs every case
}


@contextmanager
def setting_of(page, on_gpu):
    if on_gpu:
        need_engine("cupy", "gpu")
    with SETTINGS.get(page, nothing)(on_gpu) as names:
        yield {"__name__": "__main__", **names}


def need_engine(name, kind="tools"):
    need(any(status.name == name and status.available for status in hg.engines()), f"{name} is unavailable", kind)


def normal(*dim):
    return np.random.default_rng(dim).standard_normal(dim, np.float32)


def graph_of(image):
    g = hg.Graph()
    g.relu(g.tensor_like(image, name="x")).set_output().set_name("y")
    return g


def write_onnx_model():
    onnx = need_module("onnx")
    text = """<ir_version: 10, opset_import: ["": 17]>
    model (float[batch, 3, 8, 8] image) => (float[batch, 3] logits)
    { pooled = GlobalAveragePool(image) logits = Flatten(pooled) }"""
    onnx.save(need_module("onnx.parser").parse_model(text), "model.onnx")


@contextmanager
def torch_model(on_gpu):
    torch = need_module("torch", "gpu" if on_gpu else "tools")
    torch.compiler.reset()
    device = "cuda" if on_gpu else "cpu"
    yield {
        "torch": torch,
        "model": torch.nn.Conv2d(3, 4, 3).to(device),
        "images": torch.ones(2, 3, 8, 8, device=device),
    }
    torch.compiler.reset()


@contextmanager
def nothing(on_gpu):
    yield {}


@contextmanager
def readme(on_gpu):
    write_onnx_model()
    with torch_model(on_gpu) as names:
        yield names


@contextmanager
def engines(on_gpu):
    need_engine("opencl")
    image, g = normal(1, 3, 8, 8), graph_of(normal(1, 3, 8, 8))
    arrays = {
        "image": image,
        "out": np.empty_like(image),
        "weight": normal(4, 3, 3, 3),
        "images": normal(64, 3, 32, 32),
    }
    cluster = {"processes": False, "protocol": "inproc", "n_workers": 1, "dashboard_address": None}
    with need_module("distributed").Client(**cluster) as client:
        yield {"hg": hg, "np": np, "g": g, "plan": g.build(), "client": client, "batches": [image, -image], **arrays}


@contextmanager
def formats(on_gpu):
    Path("schemas").symlink_to(ROOT / "schemas")
    yield {"hg": hg, "g": graph_of(normal(2, 3))}


@contextmanager
def onnx(on_gpu):
    need_engine("opencl")
    write_onnx_model()
    yield {"images": normal(8, 3, 8, 8)}


@contextmanager
def cli(on_gpu):
    need_engine("opencl")
    g = hg.Graph(io_data_type="float")
    y = g.conv_fprop(g.tensor((2, 3, 6, 6), name="x"), g.tensor((4, 3, 3, 3), name="w"), padding=1, name="conv")
    g.tanh(y).set_output().set_name("y")
    g.save("block.json")
    with provider_registered(SimpleNamespace(hipgraph_engines=hookimpl(lambda: [Faulty()]))):
        yield {"graph": graph_of(normal(2, 3))}


class Faulty(NumpyEngine):
    """Its results are 1% too large."""

    name = "faulty"

    def build(self, part, device):
        def spoil(memory, stream):
            for tensor in part.outputs:
                memory[tensor][...] *= 1.01

        return [*super().build(part, device), Step("spoil", part.outputs, part.outputs, spoil)]


SETTINGS = {
    "README.md": readme,
    "cli.md": cli,
    "engines.md": engines,
    "formats.md": formats,
    "onnx.md": onnx,
    "torch.md": torch_model,
}
