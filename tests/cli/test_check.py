"""`run --check` passes what is right, and fails what is wrong."""

from types import SimpleNamespace

import numpy as np
import pytest

import hipgraph as hg
from hipgraph.plugin import SMALL_TYPES, Step, hookimpl
from hipgraph.reference import evaluate
from hipgraph.reference.engine import NumpyEngine
from hipgraph.runtime.discovery import provider_registered


class Faulty(NumpyEngine):
    """The reference, with `spoil(node, results)` applied after each node."""

    name = "faulty"

    def __init__(self, spoil):
        self.spoil = spoil

    def build(self, part, device):
        def work(memory, stream):
            values = {tensor: memory[tensor] for tensor in part.inputs}
            for node in part.nodes:
                results = evaluate(node, {port: values[tensor] for port, tensor in node.inputs.items()})
                results = {port: result.copy() for port, result in results.items()}
                self.spoil(node, results)
                values |= {tensor: results[port] for port, tensor in node.outputs.items()}
            for tensor in part.outputs:
                memory[tensor][...] = values[tensor]

        return [Step("spoilt", part.inputs, part.outputs, work)]


def faulty(spoil):
    return provider_registered(SimpleNamespace(hipgraph_engines=hookimpl(lambda: [Faulty(spoil)])))


def save_block(data_type="float32"):
    """Inexact arithmetic, and then steps that a rounding can tip either way."""
    g = hg.Graph(io_data_type=data_type)
    y = g.conv_fprop(g.tensor((2, 16, 32, 32), name="x"), g.tensor((16, 16, 3, 3), name="w"), padding=1, name="conv")
    y, index = g.resample(g.tanh(y * 0.25, name="tanh"), "maxpool", 2, generate_index=True, name="pool")
    index.set_output(True).set_name("index")
    g.max_unpool(y, index, 2).set_output(True).set_name("out")
    g.quantize(y, hg.Quantization(1 / 128, 128)).set_output(True).set_name("stored")
    g.save("block.json")
    return "block.json"


def test_every_hipdnn_sample_passes(cli, engine, test_data):
    paths = sorted((test_data / "hipdnn" / "graphs").glob("*.json"))
    outcomes = {path.name: cli("run", path, "--engine", engine, "--check") for path in paths}
    assert outcomes
    assert {name: outcome for name, outcome in outcomes.items() if outcome.code} == {}
    assert all(f"ran on {engine}" in o.out and "check against numpy: passed" in o.out for o in outcomes.values())


@pytest.mark.parametrize("data_type", ["float32", "float16", "bfloat16"])
def test_a_right_engine_passes_on_near_ties(cli, engine, data_type):
    outcome = cli("run", save_block(data_type), "--engine", engine, "--check", "--against=numpy")
    assert outcome.code == 0, outcome.out + outcome.err
    assert outcome.out.count(": passed") == 2


def overwrite(name, port, change):
    def spoil(node, results):
        if node.name == name:
            results[port][1, 2, 3] = change(results[port][1, 2, 3])

    return spoil


@pytest.mark.parametrize("option", ["--check", "--against=numpy"])
@pytest.mark.parametrize(
    ("name", "port", "change"),
    [
        ("conv", "y", lambda row: row * 1.001),
        ("tanh", "out_0", lambda row: np.nan),
        ("tanh", "out_0", lambda row: np.inf),
        ("pool", "index", lambda row: row ^ 1),
    ],
)
def test_a_fault_fails_and_is_traced_to_its_node(cli, option, name, port, change):
    with faulty(overwrite(name, port, change)):
        outcome = cli("run", save_block(), "--engine=faulty", option)
    assert outcome.code == 1
    assert "FAILED" in outcome.out
    traced = outcome.out.partition("the first node that differs is ")[2]
    assert traced.split()[1] == f"'{name}':"
    assert "the worst is [1, 2, 3, " in traced


def test_a_fault_that_needs_a_virtual_tensor_is_put_down_to_fusion(cli):
    def spoil(node, results):
        if node.name == "conv" and node.outputs["y"].is_virtual:
            results["y"] += 1

    with faulty(spoil):
        outcome = cli("run", save_block(), "--engine=faulty", "--check")
    assert outcome.code == 1
    assert "the fault is in how they are fused" in outcome.out


@pytest.mark.parametrize("data_type", sorted(SMALL_TYPES, key=str), ids=str)
def test_small_types_go_through_dumps_and_archives(cli, data_type):
    g = hg.Graph()
    g.transpose(g.tensor((2, 3), None, data_type, name="x")).set_output().set_name("y")
    g.save("small.json")
    codes = np.float32([[1, 2, 4], [4, 1, 1]]).astype(data_type.numpy).view(np.uint8)
    codes.tofile("x.raw")
    np.save("y.npy", codes.T)
    assert cli("run", "small.json", "--engine=numpy", "--check").code == 0
    outcome = cli("run", "small.json", "--engine=numpy", "--input=x=x.raw", "--expect=y=y.npy", "--outputs=out.npz")
    assert (outcome.code, "from 1 to 4" in outcome.out) == (0, True), outcome
    with np.load("out.npz") as saved:
        assert saved["y"].view(np.uint8).tolist() == codes.T.tolist()
        np.savez("in.npz", x=saved["y"].T)
    assert cli("run", "small.json", "--engine=numpy", "--inputs=in.npz", "--expect=y=y.npy").code == 0
