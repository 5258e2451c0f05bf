"""The Triton templates' logic, in Triton's interpreter, so that a machine with no GPU checks their results."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from needs import need

import hipgraph as hg

CASES = {
    "contractions": ["conv-3x3-ragged", "conv-stem-float32", "conv-groups", "matmul_epilogue-float16", "matmul-long-k"],
    "copies": ["matmul-large-ragged", "matmul-large-ragged-left"],
    "pairs": ["shortcut_convolution-2", "gated_linear", "projections-float16"],
}


@pytest.mark.parametrize("family", CASES)
def test_cases(family):
    for module in ("torch", "triton", "hipgraph_cupy"):
        need(importlib.util.find_spec(module), f"{module} is not installed")
    need(any(s.name == "opencl" and any(d.id == "cpu" for d in s.devices) for s in hg.engines()), "no CPU runs OpenCL")
    # Triton chooses its interpreter once, on import, so this takes a process of its own.
    command = [sys.executable, "-m", "providers.simulator", *CASES[family]]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == CASES[family], done.stderr
