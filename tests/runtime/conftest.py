import os
import subprocess
import sys
import textwrap

import pytest
from runtime.mocks import Provider

from hipgraph import reference
from hipgraph.runtime import discovery


@pytest.fixture
def install(monkeypatch):
    """Leaves only the NumPy engine, whatever the machine has. Calling it adds an engine, and returns it."""
    registry = discovery.Registry()
    registry.add(reference, "numpy")
    monkeypatch.setattr(discovery, "_registry", registry)

    def add(engine):
        registry.add(Provider(engine), engine.name)
        return engine

    return add


@pytest.fixture
def python():
    """Runs scripts at the same time, each in a new interpreter, and returns what each printed."""

    def run(*scripts, **variables):
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        commands = [[sys.executable, "-c", textwrap.dedent(script)] for script in scripts]
        children = [subprocess.Popen(c, env=environment, stdout=subprocess.PIPE, text=True) for c in commands]
        try:
            printed = [child.communicate(timeout=120)[0].strip() for child in children]
        finally:
            for child in children:
                child.kill()
        assert [child.returncode for child in children] == [0] * len(children)
        return printed

    return run
