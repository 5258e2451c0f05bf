"""Discovery and the choice of a device, on made-up platforms."""

import json
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

import hipgraph as hg
from hipgraph import cli
from hipgraph.runtime import discovery

cl = pytest.importorskip("pyopencl")
queues = pytest.importorskip("hipgraph_opencl.queues")

CPU, GPU = cl.device_type.CPU, cl.device_type.GPU
TRAITS = {
    "type": GPU,
    "available": True,
    "compiler_available": True,
    "profile": "FULL_PROFILE",
    "extensions": "",
    "version": "OpenCL 1.2",
    "driver_version": "1",
    "single_fp_config": 0,
    "double_fp_config": 0,
    "host_unified_memory": True,
    "max_compute_units": 4,
    "native_vector_width_float": 4,
    "max_work_group_size": 1024,
    "max_work_item_sizes": [96, 96, 96],
    "max_mem_alloc_size": 2**27,
    "global_mem_size": 2**34,
    "local_mem_size": 2**14,
    "global_mem_cache_size": 2**20,
}


def platform(name, **devices):
    made = SimpleNamespace(name=name, version=name)
    natives = [SimpleNamespace(name=key, platform=made, **TRAITS | traits) for key, traits in devices.items()]
    made.get_devices = lambda: natives
    return made


class BuildFailure(cl.Error):
    def __str__(self):
        return "clBuildProgram failed\n\nerror: unknown target CPU 'generic'\n"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Installs platforms, of which one called Broken builds nothing. Returns the devices that were given source."""
    compiled = []

    class Program:
        def __init__(self, context, source):
            pass

        def build(self, options, devices, cache_dir):
            compiled.extend(device.name for device in devices)
            if devices[0].platform.name == "Broken":
                raise BuildFailure
            return SimpleNamespace(devices=devices, binaries=[b"code"])

    def install(*platforms):
        monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
        monkeypatch.setattr(queues, "_discover", cache(queues._discover.__wrapped__))
        monkeypatch.setattr(discovery, "_registry", None)
        compiled.clear()
        return compiled

    monkeypatch.setenv("HIPGRAPH_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("HIPGRAPH_PROVIDERS", "numpy,opencl")
    monkeypatch.setattr(cl, "Program", Program)
    monkeypatch.setattr(queues.Queue, "commands", SimpleNamespace(context=None))
    monkeypatch.setattr(queues.Queue, "is_host", property(lambda queue: queue.is_cpu))
    return install


@pytest.fixture
def crowded(machine):
    machine(
        platform("Broken", old={"type": CPU}),
        platform("Acme OpenCL", **{"RTX 4090": {}, "RTX 4090 Ti": {}, "gfx90a:xnack-": {}}),
        platform("Portable", avx512={"type": CPU | cl.device_type.DEFAULT}),
    )


def status():
    return next(status for status in hg.engines() if status.name == "opencl")


def relu(size=4):
    g = hg.Graph()
    g.relu(g.tensor((size,), data_type="float", name="x")).set_output().set_name("y")
    return g


@pytest.mark.parametrize(
    ("name", "device_id"),
    [
        ("opencl:1:1", "opencl:1"),
        ("opencl:ACME:ti", "opencl:1"),
        ("opencl:acme:rtx 4090", "opencl:0"),
        ("opencl::gfx90a:xnack", "opencl:2"),
        ("opencl:port", "cpu"),
        ("opencl:2:512", "cpu"),
        ("opencl:2", "opencl:2"),
    ],
)
def test_a_device_is_found_by_index_or_by_name(crowded, name, device_id):
    assert [(e.name, d.id) for e, d in discovery.registry().on_device(name)] == [("opencl", device_id)]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("opencl:acme:4090", r"several .*\n  opencl:1:0 \(Acme OpenCL: RTX 4090\)\n  opencl:1:1 .*Ti\)$"),
        ("opencl:2:5", r"(?s)no OpenCL device matches.*opencl:2:0 \(Portable: avx512\)"),
        ("opencl:intel:0", "no OpenCL device matches 'opencl:intel:0'"),
        ("opencl:broken:0", "cannot build.*pocl-opencl-icd"),
        ("opencl:3", "the devices are cpu, opencl:0, opencl:1, opencl:2"),
    ],
)
@pytest.mark.parametrize("engine", [None, "opencl"])
def test_a_bad_choice_lists_the_good_ones(crowded, engine, name, message):
    with pytest.raises(hg.NotSupportedError, match=message):
        relu().build(engine, name)


def test_the_listing_names_platforms(crowded, capsys):
    cli.main(["engines", "--json"])
    devices = next(record for record in json.loads(capsys.readouterr().out) if record["name"] == "opencl")["devices"]
    assert {"id": "cpu", "name": "Portable: avx512"} in devices
    cli.main(["engines"])
    assert "opencl:0 (Acme OpenCL: RTX 4090)" in capsys.readouterr().out


def test_a_runtime_that_cannot_build_is_unavailable_with_the_cure(machine):
    machine(platform("Broken", old={"type": CPU}))
    assert "unknown target CPU 'generic'" in status().reason and "pocl-opencl-icd" in status().reason
    plan = relu(2**20).build()
    assert plan.engines == ["numpy"]
    assert not plan(x=np.full(2**20, -1, np.float32))["y"].any()


def test_only_a_failed_probe_is_repeated(machine):
    platforms = platform("Broken", old={}), platform("Acme", new={})
    for expected in ["old", "new"], ["old"]:
        compiled = machine(*platforms)
        assert [device.name for device in status().devices] == ["Acme: new"]
        assert compiled == expected


def test_an_embedded_device_needs_long_integers(machine):
    machine(platform("Acme", npu={"profile": "EMBEDDED_PROFILE"}))
    assert "no 64-bit integers" in status().reason
    machine(platform("Acme", npu={"profile": "EMBEDDED_PROFILE", "extensions": "cles_khr_int64"}))
    assert status().available


def test_the_compiler_gets_the_devices_limits(machine):
    machine(platform("Acme", npu={}))
    target = queues.queues()["opencl:0"].target
    assert (target.max_threads, target.local_bytes, target.cache_bytes) == (64, 2**14, 2**20)


@pytest.mark.parametrize("engine", ["opencl"], indirect=True)
def test_a_real_device_runs_by_name_from_the_command_line(engine, tmp_path, capsys):
    place = next(place for place, queue in queues.listed() if not queue.defect)
    relu().save(tmp_path / "relu.json")
    assert cli.main(["run", str(tmp_path / "relu.json"), "--device", "opencl:{}:{}".format(*place), "--check"]) == 0
    assert "ran on opencl" in capsys.readouterr().out


def test_a_runtime_with_no_device_is_unavailable_with_the_likely_cure(machine):
    machine(platform("Portable Computing Language"))
    assert "POCL_CACHE_DIR" in status().reason
