"""The caches that PoCL and pyopencl keep for themselves."""

import linecache
import pickle

import numpy as np
import pytest
from needs import need, need_module

import hipgraph as hg

cl, fcntl = need_module("pyopencl"), need_module("fcntl")
pytestmark = pytest.mark.parametrize("engine", ["opencl"], indirect=True)


def test_pyopencl_neither_unpickles_nor_leaks_its_invokers(engine, monkeypatch):
    invoker, loaded, loads, sources = need_module("pyopencl.invoker"), [], pickle.loads, []
    on_disk = invoker.invoker_cache
    monkeypatch.setattr(pickle, "loads", lambda data: loaded.append(data) or loads(data))
    for _ in range(2):  # the first would fill the cache
        assert hg.jit(lambda g, x: -x, engine=engine)(np.ones(1, np.float32)) == -1
        sources.append(len(linecache.cache))
    assert not loaded
    assert sources[0] == sources[1]
    assert invoker.invoker_cache is on_disk


def is_locked(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_other_processes_are_kept_out_while_pocl_builds_and_loads(engine, monkeypatch, tmp_path):
    from hipgraph_opencl.queues import queues

    queue = next((each for each in queues().values() if each.names[0] == "Portable Computing Language"), None)
    need(queue, "PoCL is not installed")
    locked, program = [], cl.Program

    def note():
        locked.append(any(map(is_locked, (tmp_path / "hipgraph-locks").iterdir())))

    monkeypatch.setenv("HIPGRAPH_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("POCL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cl, "Program", lambda *arguments: note() or program(*arguments))
    queue.program("kernel void alone(global int* x) { x[0] = 1; }")
    note()
    assert locked == [True, True, False]
