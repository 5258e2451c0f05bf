"""Files on disk: constants, and saves that fail."""

import itertools
import json
import os
import shutil
import stat
import threading

import numpy as np
import pytest
import safetensors.numpy

import hipgraph as hg
from hipgraph.formats import constants

SUFFIX = ".constants.safetensors"


def graph_with(array):
    g = hg.Graph()
    g.add(g.tensor(array.shape, data_type="float", name="x"), g.constant(array, name="w")).set_output()
    return g


def filled(value):
    return graph_with(np.full(3, value, np.float32))


def constant_in(path):
    graph = hg.load(path)
    assert [t.name for t in graph.inputs] == ["x"]
    return graph.tensors[1].data


@pytest.fixture(params=["net.bin", "net.json"])
def path(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture
def side(path):
    return path.with_name(path.name + SUFFIX)


@pytest.mark.parametrize(("name", "is_json"), [("a.json", True), ("a.JSON", True), ("a.bin", False), ("a", False)])
def test_the_name_picks_the_format_to_write_and_the_contents_the_one_to_read(every_op, tmp_path, name, is_json):
    every_op.save(str(tmp_path / name))
    assert os.listdir(tmp_path) == [name]
    assert (tmp_path / name).read_bytes() == (every_op.to_json().encode() if is_json else every_op.to_binary())
    assert hg.load((tmp_path / name).rename(tmp_path / "other.json")).to_json() == every_op.to_json()


@pytest.mark.parametrize("data_type", hg.DataType, ids=str)
def test_constants_of_each_type_come_back(tmp_path, data_type):
    array = np.array([[1, 2, 4], [0.5, 1, 2]]).astype(data_type.numpy)
    graph_with(array).save(tmp_path / "net.bin")
    data = constant_in(tmp_path / "net.bin")
    assert (data.dtype, data.shape, data.tobytes()) == (array.dtype, array.shape, array.tobytes())
    assert not data.flags.writeable


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_constants_keep_their_layout(path, side, order):
    array = np.arange(24, dtype=np.float32).reshape(2, 3, 4).transpose(order)
    graph_with(array).save(path)
    data = constant_in(path)
    assert (data.tolist(), data.strides) == (array.tolist(), array.strides)
    assert safetensors.numpy.load_file(side)["1"].tolist() == array.tolist()


def test_a_loaded_pair_is_saved_as_it_was(path, side, tmp_path):
    filled(1).save(path)
    before = path.read_bytes(), side.read_bytes()
    hg.load(path).save(path)
    assert (path.read_bytes(), side.read_bytes()) == before
    assert sorted(os.listdir(tmp_path)) == [path.name, side.name]


def test_to_hipdnn_a_constant_is_an_input_and_the_marker_a_tensor_on_no_node(tmp_path, flatc):
    filled(1).save(tmp_path / "net.bin")
    *own, marker = flatc.decode((tmp_path / "net.bin").read_bytes())["tensors"]
    assert [(t["uid"], t["virtual"]) for t in own] == [(0, False), (1, False), (2, False)]
    assert [marker[key] for key in ("uid", "data_type", "dims", "strides")] == [3, "UINT8", [1], [1]]
    assert marker["name"].startswith("hipgraph.constants:sha256:")


@pytest.mark.parametrize("write", [hg.Graph.to_binary, hg.Graph.to_json])
def test_bytes_and_text_refuse_to_lose_constants(write):
    with pytest.raises(hg.FormatError, match=r"constant 'w'; use save\(path\)"):
        write(filled(1))


def test_the_bytes_of_a_graph_with_constants_are_refused(path):
    filled(1).save(path)
    with pytest.raises(hg.FormatError, match="load it by its path"):
        hg.load(path.read_bytes())


def another_graphs(array):
    def spoil(side):
        graph_with(array).save(side.with_name("other"))
        shutil.copy(side.with_name("other" + SUFFIX), side)

    return spoil


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda side: side.unlink(), "No such file"),
        (lambda side: side.write_bytes(side.read_bytes()[:-1]), "not a safetensors file"),
        (lambda side: side.write_bytes(side.read_bytes()[:-1] + b"\x01"), "not those that the graph was saved with"),
        (lambda side: side.write_bytes(safetensors.numpy.save({})), "not those that the graph was saved with"),
        (another_graphs(np.full(3, 2, np.float32)), "not those that the graph was saved with"),
        (another_graphs(np.ones(4, np.float32)), "belongs to another graph"),
        (lambda side: os.truncate(side, 2**36), f"it has {2**36} bytes, and the limit for this one is"),
        (lambda side: side.write_bytes((10**7).to_bytes(8, "little")), "a header within the limit"),
        (lambda side: side.unlink() or os.mkfifo(side), "not a regular file"),
    ],
    ids=["lost", "cut short", "one byte changed", "empty", "other values", "other shape", "huge", "header", "pipe"],
)
def test_the_wrong_constants_are_refused(path, side, spoil, reason):
    filled(1).save(path)
    spoil(side)
    with pytest.raises(hg.FormatError, match=f"needs its constants from '{side.name}': .*{reason}"):
        hg.load(path)


def test_a_constant_whose_type_was_changed_in_the_file_is_refused(tmp_path):
    filled(1).save(path := tmp_path / "net.json")
    document = json.loads(path.read_text())
    document["tensors"][1]["data_type"] = "int32"
    path.write_text(json.dumps(document))
    with pytest.raises(hg.FormatError, match="not those that the graph was saved with"):
        hg.load(path)


def test_saving_a_graph_with_no_constants_removes_the_old_ones(path, tmp_path):
    filled(1).save(path)
    hg.Graph("bare").save(path)
    assert (os.listdir(tmp_path), hg.load(path).name) == ([path.name], "bare")


def test_a_failure_at_any_step_leaves_the_old_pair(path, side, tmp_path, monkeypatch):
    filled(1).save(path)
    for name, step in [("fsync", 0), ("fsync", 1), ("replace", 0), ("replace", 1), ("replace", 2)]:
        real, calls = getattr(os, name), itertools.count()

        def failing(*arguments, real=real, calls=calls, step=step):
            if next(calls) == step:
                raise OSError(28, "No space left on device")
            return real(*arguments)

        with monkeypatch.context() as patch, pytest.raises(hg.FormatError, match=r"cannot write .*No space left"):
            patch.setattr(os, name, failing)
            filled(2).save(path)
        assert constant_in(path).tolist() == [1, 1, 1]
        assert sorted(os.listdir(tmp_path)) == [path.name, side.name]


def test_a_crash_at_any_step_leaves_a_pair_that_loads(path, tmp_path, tmp_path_factory, monkeypatch):
    filled(1).save(path)
    snapshots, replace = [], os.replace

    def replace_and_snapshot(source, target):
        replace(source, target)
        snapshots.append(shutil.copytree(tmp_path, tmp_path_factory.mktemp("crash"), dirs_exist_ok=True))

    monkeypatch.setattr(os, "replace", replace_and_snapshot)
    filled(2).save(path)
    assert [constant_in(folder / path.name)[0] for folder in snapshots] == [1, 1, 2]


@pytest.mark.parametrize(("renames", "value"), [(1, 1), (2, 1), (3, 2)])
def test_a_failed_save_after_a_crashed_one_loses_nothing(tmp_path, monkeypatch, renames, value):
    (folder := tmp_path / "live").mkdir()
    filled(1).save(folder / "net.bin")
    replace, calls, crashed = os.replace, itertools.count(1), tmp_path / "crashed" / "net.bin"

    def crashing(source, target):
        if target == crashed:
            raise OSError(28, "No space left on device")
        replace(source, target)
        if next(calls) == renames:
            shutil.copytree(folder, crashed.parent)

    monkeypatch.setattr(os, "replace", crashing)
    filled(2).save(folder / "net.bin")
    with pytest.raises(hg.FormatError, match="No space left"):
        filled(3).save(crashed)
    assert constant_in(crashed)[0] == value


def test_a_save_between_the_reading_of_the_graph_and_of_its_constants(path, monkeypatch):
    def save_first(*arguments):
        monkeypatch.undo()
        filled(2).save(path)
        constants.read(*arguments)

    filled(1).save(path)
    monkeypatch.setattr(constants, "read", save_first)
    assert constant_in(path)[0] == 2


def test_a_second_writer_waits_for_the_first(path, side, monkeypatch):
    replace, second = os.replace, threading.Thread(target=filled(2).save, args=[path])

    def start_the_second_halfway(source, target):
        replace(source, target)
        if target == side and second.ident is None:
            second.start()
            second.join(0.1)

    monkeypatch.setattr(os, "replace", start_the_second_halfway)
    filled(1).save(path)
    second.join()
    assert constant_in(path)[0] == 2


def test_a_graph_that_cannot_be_written_leaves_the_old_pair(tmp_path):
    filled(1).save(path := tmp_path / "net.json")
    g = filled(2)
    g.add(g.outputs[0], np.inf)
    with pytest.raises(hg.FormatError, match="cannot hold inf"):
        g.save(path)
    assert constant_in(path).tolist() == [1, 1, 1]


def test_saving_keeps_the_permissions_of_the_old_file(path):
    filled(1).save(path)
    path.chmod(0o600)
    filled(2).save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize(("name", "reason"), [("absent/net.bin", "No such file"), (".", "not a regular file")])
def test_a_path_that_cannot_be_written(tmp_path, name, reason):
    with pytest.raises(hg.FormatError, match=f"cannot write .*{reason}"):
        filled(1).save(tmp_path / name)
    assert os.listdir(tmp_path) == []
