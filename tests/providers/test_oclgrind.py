"""A sample of the cases under Oclgrind, which finds accesses out of bounds and races."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from needs import need, need_module

# Small ones, since Oclgrind interprets.
SAMPLE = [
    "quantized_chain",
    "quantized_filter-odd-groups",
    "quantized_filter-depthwise-planar",
    "quantized_filter-stem",
    "quantized_matmul-odd",
    "quantized_pool_unpool-int8-channels_last",
    "quantized_transposed_conv-phases",
    "batchnorm_train-nchw",
    "conv-small-groups",
    "dgrad-depthwise-nchw",
    "gather-last-axis",
    "layernorm-odd-rows",
    "layouts-reversed",
    "matmul-gaps-reversed",
    "pool_backward_stray_indices",
    "pool_unpool-overlapping",
    "reduction-per-channel",
    "scatter_into_one_cell",
    "sdpa-diagonal",
    "softmax-rows",
    "transpose-ragged",
    "unary-float16",
    "unpool_flat-uint8-int8-gaps",
]
SMALL = "--max-wgsize", "16", "--local-mem-size", "256"
STRICT = ("--uniform-writes",)  # two writes of one value count as a race too


@pytest.fixture
def grind(tmp_path):
    """Returns what was reported. Oclgrind's exit status does not tell."""
    need(shutil.which("oclgrind"), "oclgrind is not installed")
    need_module("hipgraph_opencl")

    def run(schedules, names, options=()):
        oclgrind = ["oclgrind", "--data-races", "--num-threads", "1", *options]
        command = [*oclgrind, sys.executable, Path(__file__).with_name("grinder.py"), schedules, *names]
        environment = os.environ | {"HIPGRAPH_CACHE_DIR": str(tmp_path), "HIPGRAPH_PROVIDERS": "numpy,opencl"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stderr

    return run


@pytest.mark.parametrize(
    ("schedules", "options"), [("cpu", SMALL + STRICT), ("gpu", STRICT), ("gpu", SMALL + STRICT)], ids=str
)
def test_the_sample_is_clean(grind, schedules, options):
    report = grind(schedules, SAMPLE, options)
    assert report.splitlines() == SAMPLE, report[:4000]


@pytest.mark.parametrize("schedules", ["cpu", "gpu"])
def test_planted_faults_are_found(grind, schedules):
    report = grind(schedules, ["softmax-rows+overrun", "softmax-rows+race"], ("--max-errors", "100000"))
    overrun, race = report.split("softmax-rows+race")
    assert "Invalid write" in overrun
    assert "data race" in race
