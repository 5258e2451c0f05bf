import contextlib
import json
import os
from pathlib import Path

import pytest
from conformance import toys

from hipgraph.cli import main
from hipgraph.runtime.discovery import provider_registered


@pytest.fixture
def offer():
    """Offers an engine until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda engine: stack.enter_context(provider_registered(engine))


@pytest.fixture
def kit(tmp_path, monkeypatch):
    """Runs the command in an empty folder, and returns its exit status and its report."""
    monkeypatch.chdir(tmp_path)

    def run(pattern, *options, engine="toy"):
        status = main(["conformance", "--engine", engine, "-k", pattern, "--report", "report.json", *options])
        return status, json.loads((tmp_path / "report.json").read_text())

    return run


@pytest.fixture
def install(tmp_path, monkeypatch, offer):
    """Offers an engine of `conformance.toys` here, and through an entry point to new processes."""

    def add(name):
        (folder := tmp_path / "site" / "toy-1.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text("Name: toy\nVersion: 1\n")
        (folder / "entry_points.txt").write_text("[hipgraph]\ntoy = toy_provider:provider\n")
        source = f"from conformance.toys import {name}\nprovider = {name}()\n"
        (folder.parent / "toy_provider.py").write_text(source)
        offer(getattr(toys, name)())
        paths = [str(folder.parent), str(Path(__file__).parents[1])]
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
        monkeypatch.setenv("HIPGRAPH_PROVIDERS", "numpy,toy")
        monkeypatch.syspath_prepend(folder.parent)

    return add
