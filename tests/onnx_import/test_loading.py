"""Files, dims, refusals, the backend's plans, and the command line."""

import subprocess
import sys

import numpy as np
import pytest
from onnx_import.small_models import checked, model_of, normal, onnx

import hipgraph as hg
from hipgraph.cli import main
from hipgraph.plugin import HOST


def dense():
    return model_of("(float[batch,4] x) => (float[batch,3] y) { t = MatMul(x, w) y = Relu(t) }", w=normal(4, 3))


def test_onnx_is_imported_on_first_use_and_its_absence_is_explained():
    script = "import sys, hipgraph as hg; assert 'onnx' not in sys.modules; sys.modules['onnx'] = None; hg.onnx"
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "NotSupportedError: reading ONNX needs the package onnx" in error


@pytest.mark.parametrize("is_external", [False, True])
def test_files(tmp_path, is_external):
    onnx.save(dense(), tmp_path / "m.onnx", save_as_external_data=is_external, location="w.bin", size_threshold=0)
    graph, _ = checked(tmp_path / "m.onnx", {"x": normal(2, 4)})
    graph.save(tmp_path / "m.json")
    assert hg.load(tmp_path / "m.json").describe() == graph.describe()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../outside.bin"}, "outside the model's folder"),
        ({"location": "{root}/outside.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"location": "up/outside.bin"}, "outside the model's folder"),
        ({"location": "loop.bin"}, "not a file"),
        ({"location": "missing.bin"}, "not a file"),
        ({"location": "w.bin", "offset": "8", "length": "48"}, "bytes 8 to 56 are outside"),
        ({"location": "w.bin", "length": "44"}, "cannot read tensor 'w'"),
    ],
)
def test_bad_external_data(tmp_path, entries, message):
    model, folder = dense(), tmp_path / "model"
    folder.mkdir()
    (weight,) = model.graph.initializer
    for path in (tmp_path / "outside.bin", folder / "w.bin"):
        path.write_bytes(weight.raw_data)
    (folder / "link.bin").symlink_to(tmp_path / "outside.bin")
    (folder / "up").symlink_to(tmp_path)
    (folder / "loop.bin").symlink_to("loop.bin")
    weight.ClearField("raw_data")
    weight.data_location = weight.EXTERNAL
    for key, value in entries.items():
        weight.external_data.add(key=key, value=value.format(root=tmp_path))
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(hg.FormatError, match=message):
        hg.onnx.load(folder / "m.onnx", {"batch": 1})
    with pytest.raises(hg.FormatError, match="given by its path"):
        hg.onnx.load(model, {"batch": 1})


def test_a_linked_model_reaches_only_the_files_beside_its_target(tmp_path):
    store, folder = tmp_path / "store", tmp_path / "model"
    for path in (store / "other", folder):
        path.mkdir(parents=True)
    onnx.save(dense(), store / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    for name in ("m.onnx", "w.bin"):
        (folder / name).symlink_to(store / name)
    assert hg.onnx.load(folder / "m.onnx", {"batch": 1}).nodes
    (store / "w.bin").symlink_to((store / "w.bin").rename(store / "other" / "w.bin"))
    with pytest.raises(hg.FormatError, match="outside the model's folder"):
        hg.onnx.load(folder / "m.onnx", {"batch": 1})


def test_large_weights_are_read_from_the_models_own_file(tmp_path):
    text = "(float[2,40] x) => (float[2,3] y) { t = MatMul(x, w) u = MatMul(t, v) y = Add(u, b) }"
    onnx.save(model_of(text, w=normal(40, 100), b=normal(3), v=normal(100, 3)), tmp_path / "m.onnx")
    checked(tmp_path / "m.onnx", {"x": normal(2, 40)})


def test_a_damaged_file_loads_or_raises_our_error(tmp_path):
    data, path, refused = dense().SerializeToString(), tmp_path / "m.onnx", 0
    flipped = (data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :] for at in range(len(data)) for bit in (1, 4, 128))
    for damaged in (*(data[:at] for at in range(len(data))), *flipped):
        path.write_bytes(damaged)
        try:
            hg.onnx.load(path, {"batch": 1})
        except hg.HipgraphError:
            refused += 1
    assert refused > len(data)


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        (None, "leaves 'batch' open"),
        ({"bach": 1}, r"symbolic dims are \['batch'\]"),
        ({"batch": -1}, "cannot be"),
        ({"batch": 1.5}, "must be an integer"),
        ({"x": (2, 5)}, "declared as"),
    ],
)
def test_bad_dims(dims, message):
    with pytest.raises(hg.InvalidGraphError, match=message):
        hg.onnx.load(dense(), dims)


def test_one_error_lists_all_that_is_unsupported():
    model = model_of(
        """(float[2,3,3] x, uint16[2] wide, int64[1] to) => (float[2] y) {
        [det] d = Det(x) [narrow] c = Cast<to=5>(d) [own] o = acme.Magic(x) [odd] r = Relu<leak=1.0>(o)
        [again] e = Det(r) [shape] y = Reshape(x, to) [mirror] p = DepthToSpace<blocksize=1, mode="RDC">(w) }""",
        w=normal(1, 1, 1, 1),
    )
    with pytest.raises(hg.NotSupportedError) as caught:
        hg.onnx.load(model)
    assert str(caught.value).splitlines()[1:] == [
        "  input: type uint16 is not supported ('wide')",
        "  Det: the op is not supported ('det', 'again')",
        "  Cast: type int16 is not supported ('narrow')",
        "  acme.Magic: the op is not supported ('own')",
        "  Relu: version 14 has no attribute 'leak' ('odd')",
        "  Reshape: an operand must be constant, but depends on 'to' ('shape')",
        "  DepthToSpace: mode='RDC' is not supported ('mirror')",
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = MatMul(x, x)", "MatMul 'y': shapes .* cannot be multiplied"),
        ("y = Add(x, i)", "Add 'y': input B is int64, but must be float32"),
        ("y = Gather(x, i)", "Gather 'y': an index is out of range"),
        ("y = Relu(z)", "'z' is read before any node makes it"),
        ("y = Split<num_outputs=1099511627776>(x)", "but it names 1 results"),
        ("y = Relu(x, x)", "cannot take 2 inputs"),
        ("y = Concat(x, x)", "attribute 'axis' is missing"),
    ],
)
def test_invalid_nodes(body, message):
    with pytest.raises(hg.InvalidGraphError, match=message):
        hg.onnx.load(model_of(f"(float[2,3] x) => (float[2,3] y) {{ {body} }}", 18, i=[7]))


def test_the_backend_plans_for_each_shape_and_deciding_value():
    model = model_of("(float[n] x, int64[2] to) => (float[?,?] y) { t = Neg(x) y = Reshape(t, to) }")
    prepared = hg.onnx.Backend.prepare(model, "CPU", engine="numpy", max_plans=2)

    def plan_for(x, to):
        np.testing.assert_array_equal(prepared.run({"x": x, "to": np.array(to)})["y"], -x.reshape(to), strict=True)
        return prepared.plans[-1]

    first = plan_for(normal(6), (2, 3))
    other = plan_for(normal(6), (3, -1))
    assert plan_for(normal(6) + 1, (2, 3)) is first is not other
    last = plan_for(normal(12)[::-1], (3, -1))
    assert prepared.plans == [first, last] and last.engines == ["numpy"]
    for inputs in ([normal(6)], [normal(6).astype("d"), np.array([2, 3])], {"x": normal(6), "too": np.array([2, 3])}):
        with pytest.raises(hg.ExecutionError):
            prepared.run(inputs)


def test_the_backend_runs_a_node_and_takes_empty_inputs():
    node = onnx.helper.make_node("Concat", ["past", "new"], ["all"], axis=0)
    assert hg.onnx.Backend.run_node(node, [np.ones((0, 2), "f"), np.ones((1, 2), "f")])[0].tolist() == [[1, 1]]
    assert hg.onnx.Backend.supports_device("CPU") and not hg.onnx.Backend.supports_device("CUDA:99")


def test_a_constant_output_that_finds_no_memory_gives_our_error(monkeypatch):
    monkeypatch.setattr("hipgraph.onnx.limits.COMPUTED_ELEMENTS", 2**60)
    monkeypatch.setattr(HOST, "memory_bytes", 2**62)
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 18]>
        g () => (float[n] y) <int64[1] size = {{{2**58}}}> {{ y = ConstantOfShape(size) }}"""
    )
    with pytest.raises(hg.FormatError, match="output 'y': Unable to allocate"):
        hg.onnx.load(model)
    with pytest.raises(hg.ExecutionError, match="out of memory"):
        hg.onnx.Backend.prepare(model).run([])


@pytest.mark.parametrize("given", [[[1.0], [1.0, 2.0]], np.ma.ones((1, 4), "f"), np.ones((1, 4), ">f4")])
def test_the_backend_refuses_what_is_no_plain_array(given):
    with pytest.raises(hg.ExecutionError, match="input 'x'"):
        hg.onnx.Backend.prepare(dense()).run([given])
    with pytest.raises(hg.ExecutionError, match="input 'x'"):
        hg.onnx.Backend.run_node(onnx.helper.make_node("Relu", ["x"], ["y"]), [given])


@pytest.mark.parametrize(
    "words", ["describe", "validate", "convert m.json", "draw m.svg", "run --check", "bench --repeats 1"]
)
def test_commands(tmp_path, monkeypatch, capsys, words):
    monkeypatch.chdir(tmp_path)
    onnx.save(dense(), "m.onnx")
    command, *rest = words.split()
    assert [main([command, "m.onnx", *rest, "--dim", dim]) for dim in ("batch=2", "x=2,4")] == [0, 0]
    assert main([command, "m.onnx", *rest]) == 2
    assert "'batch'" in capsys.readouterr().err
