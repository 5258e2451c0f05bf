"""The cases compile for an MI300X and for an H100, with neither present."""

import re
import struct
import subprocess
from dataclasses import replace

import pytest
from needs import need, need_module

import hipgraph as hg
from hipgraph.errors import NotSupportedError
from hipgraph.plugin import GraphView
from hipgraph.runtime.overrides import SizePattern
from hipgraph.testing.cases import ALL

GPUS = {
    "sm_90": {"cores": 132, "shared_bytes": 232448, "warp_size": 32, "overlaps": True},
    "gfx942": {"cores": 304, "shared_bytes": 65536, "warp_size": 64},
}
ELF_MACHINES = {"sm_90": 190, "gfx942": 224}


@pytest.fixture(params=GPUS)
def gpu(request):
    need_module("hipgraph_cupy")
    need_module("triton")
    from hipgraph_cupy import rtc
    from hipgraph_cupy.gpu import Gpu

    try:
        rtc.nvrtc() if request.param == "sm_90" else rtc.hiprtc()
    except (ImportError, NotSupportedError, RuntimeError) as error:
        need(False, f"there is no compiler for {request.param}: {error}")
    return Gpu(architecture=request.param, **GPUS[request.param])


@pytest.fixture
def triton_gpu(gpu):
    return replace(gpu, pipeline_use="never")


def check_programs(gpu, programs):
    assert programs
    for kernel, binary in programs:
        assert binary.code[:4] == b"\x7fELF"
        assert struct.unpack_from("<H", binary.code, 18) == (ELF_MACHINES[gpu.architecture],)
        assert kernel.name.encode() in binary.code
        assert binary.shared_bytes <= gpu.shared_bytes


@pytest.mark.parametrize(
    ("name", "gpu"), [*((n, "gfx942") for n in ALL), *((n, "sm_90") for n in list(ALL)[::5])], indirect=["gpu"]
)
def test_case(name, gpu):
    """A sample serves for the H100, on which the GPU tests build and run them all."""
    check_programs(gpu, gpu.compile(GraphView.of(ALL[name]()[0]).pruned()))


def block(batch=8, data_type="half"):
    g = hg.Graph(io_data_type=data_type)
    x, w = g.tensor((batch, 64, 32, 32), (65536, 1, 2048, 64)), g.tensor((128, 64, 3, 3), (576, 1, 192, 64))
    g.relu(g.conv_fprop(x, w, padding=1, bias=g.tensor((128,)))).set_output()
    return GraphView.of(g)


def test_a_dense_convolution_and_its_epilogue_are_one_triton_kernel(triton_gpu):
    ((kernel, _),) = triton_gpu.compile(block())
    assert len(re.findall(r"tl\.dot\(", kernel.source.partition(f"def {kernel.name}")[2])) == 1
    assert len(kernel.stage.nodes) == 4


def test_a_template_that_outgrows_shared_memory_yields_to_generated_c(triton_gpu, monkeypatch):
    from hipgraph_cupy import tiles

    monkeypatch.setattr(tiles, "choose_tile", lambda *_: tiles.Tile(128, 128, 64, 8, 2))
    small = replace(triton_gpu, shared_bytes=2**13)
    ((kernel, _),) = programs = small.compile(block())
    check_programs(small, programs)
    assert "Triton" not in kernel.schedule


def test_sizes_compile_as_launch_arguments(gpu):
    programs = gpu.compile(SizePattern.of(block(8), block(3)).applied(block(8)))
    check_programs(gpu, programs)
    ((kernel, _),) = programs
    assert kernel.group_count([3]) < kernel.group_count([8])


def test_the_launcher_passes_as_many_arguments_as_triton_declares(triton_gpu):
    """Triton appends arguments of its own, and how many differs between its releases."""
    from hipgraph_cupy.gpu import SPARE_PARAMS

    ((kernel, binary),) = triton_gpu.compile(block())
    if triton_gpu.capability:  # one EIATTR_KPARAM_INFO record for each parameter
        declared = binary.code.count(b"\x04\x17\x0c\x00\x00\x00\x00\x00")
    else:
        declared = binary.code.count(b"global_buffer")
    assert len(kernel.tensors) <= declared <= len(kernel.tensors) + SPARE_PARAMS


@pytest.mark.parametrize("gpu", ["sm_90"], indirect=True)
def test_no_packed_16_bit_sum_reaches_nvidias_assembler(triton_gpu, tmp_path):
    """Some releases of it drop their constants. Without the workaround, this kernel has several."""
    (_, binary), _ = triton_gpu.compile(GraphView.of(ALL["conv_with_small_indices"]()[0]))
    (cubin := tmp_path / "kernel.cubin").write_bytes(binary.code)
    assembly = subprocess.check_output([need_module("triton").knobs.nvidia.nvdisasm.path, cubin], text=True)
    assert "HGMMA" in assembly
    assert ".16x2" not in assembly
