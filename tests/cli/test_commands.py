"""The commands, on good input and on a user's mistakes."""

import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import hipgraph as hg
from hipgraph.plugin.cache import cache_folder, cached

A, B = np.arange(6, dtype=np.float32).reshape(2, 3), np.full((2, 3), 10, np.float32)


def save_sum(path="sum.json", names=("a", "b", "c"), data_type="float32", stride=None, **settings):
    g = hg.Graph(**settings)
    a, b = (g.tensor((2, 3), stride, data_type, name=name, uid=uid) for name, uid in zip(names, (1, 2), strict=False))
    (a + b).set_output(True).set_name(names[2]).set_uid(3)
    g.save(path)
    return path


def test_the_cache_is_shown_and_cleared_of_its_own_files_alone(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("HIPGRAPH_CACHE_DIR", str(tmp_path))
    assert "holds 0 entries" in cli("cache", "info").out
    for key in range(3):
        cached([key], lambda: bytes(2**19))
    (other := next(cache_folder().iterdir()) / "notes.txt").write_text("kept")
    assert cli("cache", "info").out == f"{cache_folder()}: holds 3 entries, 1.5 MiB\n"
    assert "removed 3 entries" in cli("cache", "clear").out
    assert cached([0], lambda: b"anew") == b"anew"
    assert other.read_text() == "kept"


def test_engines_lists_devices_as_text_and_json(cli):
    listed = {record["name"]: record for record in json.loads(cli("engines", "--json").out)}
    assert listed["numpy"]["devices"][0]["id"] == "cpu"
    assert listed["numpy"]["id"] == hg.engine_id("numpy")
    assert all(record["available"] == (record["reason"] is None) for record in listed.values())
    assert [line.split()[0] for line in cli("engines").out.splitlines() if not line.startswith(" ")] == list(listed)


def test_python_m_gives_the_exit_status(cli):
    command = [sys.executable, "-m", "hipgraph", "validate"]
    assert subprocess.run([*command, save_sum()], capture_output=True).returncode == 0
    assert subprocess.run([*command, "absent.json"], capture_output=True).returncode == 2


def test_standard_output_may_be_closed_or_unwritable(cli, monkeypatch):
    path = save_sum()
    monkeypatch.setattr(sys, "stdout", None)
    assert cli("describe", path).code == 0
    with open(os.open(path, os.O_RDONLY), "w") as unwritable:
        monkeypatch.setattr(sys, "stdout", unwritable)
        outcome = cli("describe", path)
    assert outcome.code == 2 and "Bad file descriptor" in outcome.err


def test_describe_shows_a_graph_that_validate_refuses(cli):
    contents = json.loads(Path(save_sum()).read_text())
    contents["tensors"][0]["dims"] = [2, 5]
    Path("bad.json").write_text(json.dumps(contents))
    described, validated = cli("describe", "bad.json"), cli("validate", "bad.json")
    assert (described.code, validated.code) == (0, 2)
    assert described.out.startswith("Pointwise:ADD [")
    assert "input  'a' (uid 1): float, dims [2, 5]" in described.out
    assert "do not broadcast" in validated.err


def test_convert_goes_to_binary_and_back(cli):
    assert cli("convert", save_sum(), "sum.bin").code == cli("convert", "sum.bin", "again.json").code == 0
    assert not Path("sum.bin").read_bytes().startswith(b"{")
    assert Path("again.json").read_text() == Path("sum.json").read_text()


def test_run_reads_and_writes_archives_by_name_or_uid(cli, engine):
    np.savez("in.npz", **{"a": np.asfortranarray(A), "2": B.astype(">f4")})
    assert cli("run", save_sum(), "--engine", engine, "--inputs=in.npz", "--outputs=out.npz").code == 0
    assert np.load("out.npz")["c"].tolist() == (A + B).tolist()


def test_raw_dumps_follow_the_declared_strides(cli):
    np.float32([0, 3, -1, 1, 4, -1, 2, 5]).tofile("a.raw")
    np.float32([10, 13, -1, 11, 14, -1, 12, 15]).tofile("c.raw")
    np.save("b.npy", B)
    np.save("wrong.npy", B)
    command = ("run", save_sum(stride=(1, 3)), "--engine=numpy", "--input=a=a.raw", "--input=2=b.npy")
    assert cli(*command, "--expect=c=c.raw").code == 0
    wrong = cli(*command, "--expect=c=wrong.npy")
    assert wrong.code == 1
    assert "differs in 5 of 6 elements" in wrong.out


def test_bfloat16_survives_an_archive(cli):
    np.savez("in.npz", a=A.astype(ml_dtypes.bfloat16), b=B.astype(ml_dtypes.bfloat16))
    first, second = (save_sum(f"{n}.json", tuple(n), "bfloat16") for n in ("abc", "cbd"))
    np.save("b.npy", B.astype(ml_dtypes.bfloat16))
    assert cli("run", first, "--engine=numpy", "--inputs=in.npz", "--outputs=c.npz").code == 0
    assert cli("run", second, "--engine=numpy", "--inputs=c.npz", "--input=b=b.npy", "--outputs=d.npz").code == 0
    assert np.load("d.npz")["d"].view(ml_dtypes.bfloat16).tolist() == (A + 2 * B).tolist()


def test_the_seed_decides_the_inputs(cli):
    outputs = [cli("run", save_sum(), "--engine=numpy", f"--seed={seed}").out for seed in (0, 0, 1)]
    assert outputs[0] == outputs[1] != outputs[2]


@pytest.mark.parametrize("name", ["", "../escape", "/root", "C:x", "a\\b", "3"])
def test_an_unfit_name_is_saved_under_its_uid(cli, name):
    assert cli("run", save_sum(names=("a", "b", name)), "--engine=numpy", "--outputs=out.npz").code == 0
    assert list(np.load("out.npz")) == ["3"]


def test_bench_reports_a_time(cli, engine):
    outcome = cli("bench", save_sum(), "--engine", engine, "--repeats=2")
    assert outcome.code == 0, outcome.err
    assert f"ran on {engine}" in outcome.out
    assert "the median of 7 rounds of 2" in outcome.out


def test_a_missing_preferred_engine_is_a_warning(cli):
    outcome = cli("run", save_sum(preferred_engine="absent"))
    assert outcome.code == 0
    assert outcome.err.startswith("hipgraph: warning: the preferred engine")


@pytest.mark.parametrize("line", ["convert sum.json old", "draw sum.json old", "run sum.json --outputs old"])
def test_a_failed_write_leaves_the_old_file(cli, monkeypatch, line):
    def full(_):
        raise OSError(28, "No space left on device")

    save_sum()
    Path("old").write_text("whole")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in cli(*line.split()).err
    assert (Path("old").read_text(), sorted(os.listdir())) == ("whole", ["old", "sum.json"])


def test_results_go_through_a_link_or_into_a_pipe(cli):
    Path("link.svg").symlink_to("real.svg")
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        assert cli("draw", save_sum(), "link.svg").code == cli("draw", "sum.json", "pipe").code == 0
        assert pipe.read() == Path("real.svg").read_text() != ""


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


MISTAKES = {
    "run absent.json": "No such file",
    "run .": "directory",
    "describe a.npy": "'a.npy'",
    "convert sum.json no/folder.bin": "cannot write",
    "convert sum.json sum.ONNX": "writes only JSON and binary",
    "run sum.json --inputs huge.npz": "the limit for the graph's inputs is",
    "run sum.json --inputs bzip2.npz": "not compressed as NumPy does it",
    "run sum.json --input a=header.npy": "its header has 4,294,967,295 bytes",
    "run sum.json --engine absent": "engine 'absent' is unavailable",
    "run sum.json --against absent": "engine 'absent' is unavailable",
    "run sum.json --device absent:0": "no engine has a device",
    "run sum.json --outputs no/folder.npz": "cannot write",
    "run sum.json --inputs a.npy": "not a zip file",
    "run sum.json --inputs half.npz": "has no array for 'b'",
    "run sum.json --inputs objects.npz": "holds object",
    "run sum.json --input a=objects.npy": "holds object",
    "run sum.json --input a=pickle.npy": "magic string",
    "run sum.json --input a=doubles.npy": "holds float64 (2, 3)",
    "run sum.json --input a=turned.npy": "holds float32 (3, 2)",
    "run sum.json --input a=short.npy": "cut short",
    "run sum.json --input a=short.raw": "has 24 bytes, but this has 20",
    "run sum.json --input a=absent.npy": "No such file",
    "run sum.json --input z=a.npy": "not among the graph's inputs: 'a', 'b'",
    "run sum.json --expect a=a.npy": "not among the graph's outputs: 'c'",
    "run sum.json --input a=a.npy --input 1=a.npy": "given twice",
    "run sum.json --input a.npy": "'=' and a file",
    "run twins.json --input x=a.npy": "ambiguous",
    "run broadcast.json --input a=a.npy": "at one address",
    "run sum.json --seed -1": "at least 0",
    "bench sum.json --repeats 0": "at least 1",
    "": "required",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_gives_one_message(cli, line):
    save_sum()
    save_sum("twins.json", ("x", "x", "y"))
    save_sum("broadcast.json", stride=(0, 1))
    objects = np.full((2, 3), Trap())
    for name, array in {"a": A, "doubles": A.astype(np.float64), "turned": A.T, "objects": objects}.items():
        np.save(name, array)
    np.savez("half.npz", a=A)
    np.savez("objects.npz", a=objects, b=B)
    Path("pickle.npy").write_bytes(pickle.dumps(Trap()))
    Path("short.npy").write_bytes(Path("a.npy").read_bytes()[:-4])
    Path("header.npy").write_bytes(b"\x93NUMPY\2\0\xff\xff\xff\xff")
    with open("huge.npz", "wb") as file:
        file.truncate(2**30)
    with zipfile.ZipFile("bzip2.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.write("a.npy")
    Path("short.raw").write_bytes(bytes(20))

    outcome = cli(*line.split())
    assert outcome.code == 2
    assert outcome.err.count("error:") == 1
    assert MISTAKES[line] in outcome.err
    assert not Path("unpickled").exists()
