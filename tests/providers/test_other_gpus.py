"""What the libraries ask of us on GPUs, drivers and installs other than those that the GPU tests use."""

import ctypes
import subprocess
import sys

import pytest
from needs import need, need_module

import hipgraph as hg
from hipgraph import compiler
from hipgraph.errors import NotSupportedError
from hipgraph.plugin import GraphView

need_module("hipgraph_cupy")
from hipgraph_cupy import driver, rtc, triton_pool  # noqa: E402
from hipgraph_cupy.gpu import Gpu  # noqa: E402


def product():
    g = hg.Graph(io_data_type="half")
    (g.tensor((256, 256)) @ g.tensor((256, 256))).set_output()
    return GraphView.of(g)


@pytest.mark.parametrize(("columns", "is_used"), [(512, True), (0, False)])
def test_a_kernel_that_needs_too_much_tensor_memory_uses_none(monkeypatch, tmp_path, columns, is_used):
    """With Triton 3.6, the gradient of float32 attention with heads of 64 would take 640 columns of the 512."""
    nvdisasm = need_module("triton").knobs.nvidia.nvdisasm.path
    worker = f"from hipgraph_cupy import triton_worker as w; w.TENSOR_MEMORY = {columns}; w.main()"
    monkeypatch.setattr(triton_pool, "_COMMAND", [sys.executable, "-c", worker])
    monkeypatch.setattr(triton_pool, "_idle", [])
    monkeypatch.setattr(compiler, "cached", lambda key, make: make())
    ((_, binary),) = Gpu(architecture="sm_100", cores=148, shared_bytes=232448, warp_size=32).compile(product())
    triton_pool._stop_all()
    (cubin := tmp_path / "kernel.cubin").write_bytes(binary.code)
    assert ("UTCHMMA" in subprocess.check_output([nvdisasm, cubin], text=True)) == is_used


@pytest.mark.parametrize(
    ("cuda", "triton", "is_replaced"), [(12080, "3.9.0", True), (12080, "3.6.0", False), (13000, "3.9.0", False)]
)
def test_a_driver_for_cuda_12_gets_code_from_its_own_assembler(monkeypatch, cuda, triton, is_replaced):
    need_module("triton")
    monkeypatch.setattr(driver, "version", lambda: cuda)
    monkeypatch.setattr(triton_pool, "triton_version", lambda: triton)
    monkeypatch.setattr(triton_pool, "_COMMAND", ["sh", "-c", "$TRITON_PTXAS_BLACKWELL_PATH --version 2>&1"])
    assert ("release 12." in triton_pool._start().communicate()[0]) == is_replaced
    assert len(triton_pool.fingerprint.__wrapped__()) == 2 + is_replaced


def test_two_releases_of_rocm_do_not_share_kernels(tmp_path):
    try:
        real = rtc.hiprtc()._library
    except NotSupportedError as error:
        need(False, str(error))

    def version(release):
        (link := tmp_path / release).symlink_to(f"libhiprtc.so.{release}")
        return rtc.RuntimeCompiler(ctypes.CDLL(str(link), handle=real._handle), "hiprtc", "Code").version

    assert version("7.0") != version("7.1")


def test_cudas_runtime_is_loaded_before_cudnn_asks_for_it_by_name():
    need_module("hipgraph_cudnn") and need_module("cuda") and need_module("nvidia")
    code = """
import sys, types
sys.modules["cudnn"] = types.SimpleNamespace(create_handle=lambda: print(open("/proc/self/maps").read()))
from hipgraph_cudnn import library
library.Handle()
"""
    assert "libcudart.so" in subprocess.check_output([sys.executable, "-c", code], text=True)
