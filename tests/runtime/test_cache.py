"""The disk cache may save time, and may never change a result."""

import os

import numpy as np
import pytest
from runtime.mocks import whole

import hipgraph as hg
from hipgraph.compiler import cached, in_parallel
from hipgraph.plugin import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HIPGRAPH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_an_entry_is_made_once_for_each_key(folder):
    keys = [("ab", "c"), ("a", "bc"), ("abc",), (1,), ("1",)]
    for key in keys:
        cached(key, lambda key=key: repr(key).encode())
    assert [cached(key, pytest.fail) for key in keys] == [repr(key).encode() for key in keys]
    assert folder.joinpath("kernels").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:20], lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cached(["key"], lambda: b"first")
    (entry,) = files(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached(["key"], lambda: b"second") == b"second"
    assert cached(["key"], pytest.fail) == b"second"


def test_a_folder_that_cannot_be_made_costs_only_time(folder):
    folder.write_text("a file is in the way, which stops even the superuser")
    assert [cached(["key"], lambda made=made: made) for made in (b"first", b"second")] == [b"first", b"second"]


def test_a_failed_write_or_build_leaves_no_file(folder):
    cached(["key"], lambda: b"first")
    (entry,) = files(folder)
    entry.unlink()
    entry.mkdir()
    assert cached(["key"], lambda: b"second") == b"second"
    with pytest.raises(ZeroDivisionError):
        cached(["other"], lambda: 1 / 0)
    assert files(folder) == []


def test_the_least_recently_used_entries_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 256 * 2500)  # two entries in each of its 256 folders
    cached(["favourite"], lambda: bytes(1000))
    (favourite,) = files(folder)
    os.utime(favourite, (0, 0))
    stale = [favourite.with_name(name) for name in "ab"]
    for age, path in enumerate(stale):
        path.write_bytes(bytes(1000))
        os.utime(path, (age + 1, age + 1))
    cached(["favourite"], pytest.fail)
    cache._write(favourite.with_name("new"), bytes(1000))
    assert {path.name for path in files(folder)} == {favourite.name, "new"}


def test_work_in_parallel_is_done_once_and_its_errors_arrive():
    seen = []
    assert in_parallel(lambda n: seen.append(n) or -n, [1, 2, 1, 3]) == {1: -1, 2: -2, 3: -3}
    assert sorted(seen) == [1, 2, 3]
    with pytest.raises(ZeroDivisionError):
        in_parallel(lambda n: 1 / n, [1, 0, 2])


@pytest.mark.parametrize("change", [{}, {"scale": 3}, {"order": "F"}, {"dtype": "int32"}, {"weight": 5}], ids=str)
def test_graphs_that_differ_in_one_thing_do_not_share_results(engine, change):
    settings = {"scale": 2, "order": "C", "dtype": "float32", "weight": 1} | change
    x = whole(5, 5).astype(settings["dtype"], order=settings["order"])
    weights, g = np.arange(5, dtype=x.dtype) * settings["weight"], hg.Graph()
    (g.tensor_like(x) * settings["scale"] + g.constant(weights)).set_output().set_name("y")
    assert np.array_equal(g.build(engine)(x)["y"], x * settings["scale"] + weights)


RUN = """
import os, numpy, hipgraph
g = hipgraph.Graph()
(-g.tensor((2,), data_type="float")).set_output().set_name("y")
print(g.build(os.environ["ENGINE"])(numpy.ones(2, "float32"))["y"])
"""


@pytest.mark.parametrize("engine", ["opencl", pytest.param("cupy", marks=pytest.mark.gpu)], indirect=True)
def test_processes_fill_one_cache_together_and_repair_it(engine, folder, python):
    assert python(*[RUN] * 4, ENGINE=engine) == ["[-1. -1.]"] * 4
    entries = files(folder)
    for entry in entries:
        os.truncate(entry, 32)
    assert python(RUN, ENGINE=engine) == ["[-1. -1.]"]
    assert files(folder) == entries
    assert min(entry.stat().st_size for entry in entries) > 32
