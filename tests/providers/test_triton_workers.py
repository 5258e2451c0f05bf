"""The pool of Triton's worker processes, with a stand-in for the compiler."""

import json
import os
import sys

import pytest
from needs import need_module

import hipgraph as hg

WORKER = """
import os, sys
sys.path.insert(0, {folder!r})
import triton_worker

def reply(request, folder):
    if request == "crash":
        os._exit(3)
    return os.getpid() if request == "who" else 1 / 0

triton_worker.MOST_REQUESTS = 3
triton_worker.unpack_short_arithmetic = lambda: None
triton_worker.compile_request = lambda *request: {{"pid": reply(*request)}}
triton_worker.main()
"""


@pytest.fixture
def ask(monkeypatch):
    pool = need_module("hipgraph_cupy") and need_module("hipgraph_cupy.triton_pool")
    monkeypatch.setattr(pool, "_COMMAND", [sys.executable, "-c", WORKER.format(folder=str(pool._WORKER.parent))])
    monkeypatch.setattr(pool, "_idle", [])
    yield lambda request: json.loads(pool.compile_in_worker(json.dumps(request)))["pid"]
    pool._stop_all()


def test_a_worker_is_reused_until_it_retires_and_ctrl_c_does_not_reach_it(ask):
    first, *rest = [ask("who") for _ in range(4)]
    assert rest[:2] == [first] * 2 and rest[2] != first
    assert os.getpgid(rest[2]) != os.getpgrp()


@pytest.mark.parametrize(("fault", "message"), [("crash", "exited with status 3"), ("error", "ZeroDivisionError")])
def test_a_failure_costs_only_its_own_request(ask, fault, message):
    ask("who")
    with pytest.raises(hg.NotSupportedError, match=message):
        ask(fault)
    assert ask("who") != os.getpid()
