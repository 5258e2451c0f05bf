"""Text from a file reaches no kernel, path or terminal escape, and nothing is unpickled."""

import os
import re
import traceback
from pathlib import Path

import numpy as np
import pytest
from needs import need_module

import hipgraph as hg
from hipgraph import compiler
from hipgraph.plugin import GraphView

MARK = "mark7"
NAME = f"../{MARK}*/ \"'\n#error \x1b]0;x\x07\x9b2J\r\u202e"
LINES = ["describe", "validate", "convert out.json", "draw out.svg", "run --explain --check --outputs=out.npz"]
LINES += ["bench --repeats=1 --explain", "run --input=absent=a.npy", "run --engine=absent"]


def named_graph(name=NAME):
    g = hg.Graph(name, io_data_type="half")
    x = g.tensor((1, 16, 16, 16), name=f"{name}x")
    y = g.conv_fprop(x, g.constant(np.ones((16, 16, 1, 1), np.float16), name=f"{name}w"), name=f"{name}conv")
    g.softmax(g.sdpa(y, y, y, name=f"{name}attention")[0], -1, name=name).set_output().set_name(name)
    return g


def save_graph(fault):
    g = named_graph()
    if fault == "unsupported":
        g.custom_op(NAME, g.outputs, data=NAME.encode(), name=NAME)[0].set_dim([1]).set_output()
    g.save("in.json")
    if fault == "invalid":
        Path("in.json").write_text(Path("in.json").read_text().replace("[1,16,16,16]", "[1,15,16,16]", 1))
    return "in.json"


def save_model(fault):
    onnx = need_module("onnx")
    x, y = (onnx.helper.make_tensor_value_info(NAME + end, 1, [2]) for end in "xy")
    op_type, settings = {"unsupported": (NAME, {}), "invalid": ("Einsum", {"equation": NAME})}.get(fault, ("Neg", {}))
    node = onnx.helper.make_node(op_type, [x.name], [y.name], NAME, **settings)
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([node], NAME, [x], [y])), "in.onnx")
    return "in.onnx"


def is_plain(text):
    return text.replace("\n", "").isprintable() and "\n#error" not in text


@pytest.mark.parametrize("save", [save_graph, save_model])
@pytest.mark.parametrize("fault", [None, "invalid", "unsupported"])
def test_no_command_prints_an_escape_or_makes_a_path_of_a_name(cli, tmp_path, monkeypatch, save, fault):
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir("inner")
    path, printed = save(fault), ""
    for command, *rest in map(str.split, LINES):
        outcome = cli(command, path, *["--engine=numpy"] * (command in ("run", "bench")), *rest)
        printed += outcome.out + outcome.err
    assert MARK in printed and is_plain(printed)
    assert os.listdir(tmp_path) == ["inner"] and MARK not in str(os.listdir())
    assert fault or MARK not in str(list(np.load("out.npz")))


@pytest.mark.parametrize("save", [save_graph, save_model])
@pytest.mark.parametrize("fault", ["invalid", "unsupported"])
def test_no_traceback_holds_an_escape(cli, save, fault):
    with pytest.raises(hg.HipgraphError) as caught:
        (hg.load if save is save_graph else hg.onnx.load)(save(fault)).build("numpy")
    shown = "".join(traceback.format_exception(caught.value))
    assert MARK in shown and is_plain(shown)


@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_names_are_no_part_of_a_gpu_kernel(architecture):
    need_module("triton")
    gpu = need_module("hipgraph_cupy.gpu").Gpu(architecture=architecture, cores=132, shared_bytes=65536, warp_size=32)

    def jobs(name):
        stages = compiler.fused_stages(GraphView.of(named_graph(name)), gpu)
        return [gpu.job(kernel) for kernel in compiler.kernels_for(stages, gpu.generate)]

    assert jobs(NAME) == (plain := jobs("plain"))
    assert {job.is_triton for job in plain} == {True, False}


@pytest.mark.parametrize("engine", ["opencl"], indirect=True)
def test_names_are_no_part_of_an_opencl_kernel(engine, monkeypatch):
    class Seen(BaseException):
        pass

    def stop_before_compiling(key, make):
        raise Seen(key)

    def source(name):
        with pytest.raises(Seen, match=r"void \w+\(") as caught:
            named_graph(name).build(engine, "cpu")
        return caught.value.args

    hg.jit(lambda g, x: -x, engine=engine, device="cpu")(np.ones(1))  # the engine's own probes come first
    monkeypatch.setattr(compiler, "cached", stop_before_compiling)
    assert source(NAME) == source("plain")


def test_no_module_unpickles(request):
    root = request.config.rootpath
    paths = [*root.glob("hipgraph/**/*.py"), *root.glob("plugins/*/hipgraph_*/**/*.py")]
    ways = r"\b(import|from) (\w*pickle|marshal|shelve|dill|joblib)\b|\b(np|torch)\.load\(|pickle=True"
    assert paths and [path for path in paths if re.search(ways, path.read_text("utf-8"))] == []
