"""The benchmarks compare like with like, and time nothing that is wrong."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from needs import need_module

from benchmarks import families, models, publish
from benchmarks.row import Labels, Tokens
from benchmarks.rows import ROWS, matmul

SHORTENED = {
    models.vit_b16: {"depth": 1, "width": 128},
    models.bert_base: {"depth": 1, "width": 128},
    models.convnext_tiny: {"depths": (1, 1)},
    models.efficientnet_b0: {"stages": 3},
}


@pytest.fixture(autouse=True)
def gradients_restored():
    """A benchmark switches them off for its whole process."""
    torch = need_module("torch")
    yield
    torch.set_grad_enabled(True)


def small_case(name):
    """The row at batch 1, with a much smaller plane."""
    from benchmarks.case import Case

    row = ROWS[name]
    if name.startswith("cpu-op-"):
        inputs = row.inputs
    elif row.work.__module__ == families.__name__:  # filters keep their dims, and operands their agreement
        batch, smaller = row.inputs[0][0], {112: 12, 56: 6, 28: 6, 4096: 64, 8192: 96}
        inputs = [type(d)((2 if d[0] == batch else d[0], *(smaller.get(n, n) for n in d[1:]))) for d in row.inputs]
    elif row.is_training:  # in float32, where the check is tight
        row = replace(row, work=partial(models.resnet50, depths=(2, 1)), data_type="float32")
        inputs = [(3, 3, 16, 16), Labels((3,))]
    elif row.work in SHORTENED:
        inputs = [Tokens((2, 5)) if row.work is models.bert_base else (2, 3, 32, 32)]
        row = replace(row, work=partial(row.work, **SHORTENED[row.work]))
    elif row.is_model:
        inputs = [(1, 3, 32, 32)]
    elif row.work is matmul:
        inputs = [(3, 50), (50, 7)]
    else:
        inputs = [type(d)((1, d[1], d[2] // 4, d[3] // 4) if len(d) == 4 else (3, d[1])) for d in row.inputs]
    return Case(replace(row, inputs=inputs), "cpu")


@pytest.mark.parametrize("name", [name for name in ROWS if not re.search("-b64$|^op-|^cpu-op-.*-large$", name)])
def test_a_row_means_the_same_to_hipgraph_and_to_pytorch(name):
    case = small_case(name)
    case.poison()
    case.graph.build("numpy").execute(case.arrays)
    assert case.check(case.outputs) < 0.1
    if not case.row.is_quantized:
        assert case.check(case.module()(*case.peer_inputs)) < 0.1


@pytest.mark.parametrize(
    ("name", "interface"),
    [
        *((name, "onnx") for name in ("vit-b16-b1", "bert-b3-s211-f32", "convnext-t-b17-bf16", "efficientnet-b0-b17")),
        *((name, "hg.jit") for name in ("drelu-bn-backward", "resnet50-train-b17")),
        ("resnet50-train-b17", "torch.compile"),
    ],
)
def test_a_row_means_the_same_through_an_interface(name, interface):
    need_module("onnx")
    from benchmarks.interfaces import INTERFACES

    case = small_case(name)
    case.poison()
    assert case.check(INTERFACES[interface](case, "numpy", False)()) < 0.1


@pytest.mark.parametrize("row", [*families.rows("cuda"), *families.rows("cpu")], ids=lambda row: row.name)
def test_every_size_of_a_family_is_a_valid_graph(row):
    assert row.graph().outputs


def test_an_unwritten_element_fails_the_check():
    case = small_case("bn-add-relu")
    from benchmarks.case import WrongResultError

    case.graph.build("numpy").execute(case.arrays)
    case.outputs[0][0, 0, 0, 0] = float("nan")
    with pytest.raises(WrongResultError):
        case.check(case.outputs)


@pytest.mark.parametrize("name", ["cpu-depthwise3-int8", "cpu-mobilenetv2-int8-b1"])
def test_a_quantized_row_stays_close_to_its_float_row(name):
    from benchmarks.exact import ExactLayers
    from benchmarks.peers import Module
    from benchmarks.quantized import BYTES

    case = small_case(name)
    case.graph.build("numpy").execute(case.arrays)
    x, y = case.peer_inputs[0].float(), case.outputs[0].float()
    if case.row.data_type == "uint8":
        x, y = ExactLayers([]).load(x, BYTES), y * 6 / 255
    weights = replace(case.row, is_quantized=False, data_type="float32").graph_and_weights()[1]
    (expected,) = Module(case.row.work, [x.new_tensor(w) for w in weights], ExactLayers)(x)
    assert (y - expected).norm() < 0.1 * expected.norm()


def test_the_command_goes_on_after_a_failure(tmp_path):
    need_module("pyopencl")
    options = ["--device=cpu", "--rows=softmax-small", "--peers=eager", f"--json={tmp_path / 'out.json'}"]
    command = [sys.executable, "-m", "benchmarks", *options, "--engines", "numpy", "absent", "opencl:0", "numpy+tuned"]
    env = os.environ | {"POCL_DEVICES": "pthread pthread"}  # the second takes pyopencl arrays, as a GPU does
    done = subprocess.run(command, env=env, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    result = json.loads((tmp_path / "out.json").read_text())["softmax-small"]
    assert done.returncode == 1
    assert "FAILED softmax-small, absent" in done.stdout
    assert result["seconds"].keys() == {"eager", "numpy", "opencl:0", "numpy+tuned"}
    assert result["ratio"] == result["seconds"]["eager"] / result["seconds"]["numpy"]


def saved_run(hardware="A GPU", **rows):
    machine = {"hardware": hardware, "versions": {"torch": "2.11"}}
    return {"machine": machine} | {name.replace("_", "-"): result for name, result in rows.items()}


RUNS = [
    saved_run(
        stem7={"floor": 41e-6, "seconds": {"compile": 226e-6, "xla": 160e-6, "cupy": 999e-6, "all+tuned": 80e-6}},
        grouped3={"seconds": {"cudnn-graph": 84e-6, "cupy": 168e-6, "cupy+tuned": 70e-6, "all+tuned": 42e-6}},
        conv3_odd={"seconds": {"eager": 10e-6, "compile": 30e-6, "onnx": 15e-6}},
    ),
    saved_run(stem7={"seconds": {"cupy": 20e-6}, "problems": {"all+tuned": "WrongResultError"}}),
]


def test_the_tables_join_runs_and_hide_no_loss():
    lines = publish.markdown(publish.Results(RUNS), "chart.svg").splitlines()
    assert lines[0].startswith("A GPU; torch 2.11.")
    assert "| grouped3 | - | cudnn-graph | 84.0 | 168 (0.50) | 70.0 (1.20) | 42.0 (2.00) | 1.7 |" in lines
    assert "| stem7 | 41.0 | xla | 160 | 20.0 (8.00†) | - | failed | 2.0 |" in lines
    assert "| Geometric mean |  |  |  | **2.00** | **1.20** of 1 rows | **2.00** of 1 rows | 2.0 |" in lines
    assert "| conv3-odd | - | compile | 30.0 | - | - | 15.0 (2.00) | - | 0.9 |" in lines
    assert "- `cupy`: loses grouped3." in lines
    assert "- `cupy`, tuned: loses no row. Level or ahead, but short of the target: grouped3." in lines
    assert any(line.startswith("- Not measured: maxpool-train, ") for line in lines)


def test_runs_on_different_hardware_are_not_joined():
    with pytest.raises(ValueError, match="different hardware"):
        publish.Results([*RUNS, saved_run("Another")])
