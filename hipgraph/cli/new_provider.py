"""The command that starts a provider."""

import re
import shutil
from argparse import Namespace
from importlib.resources import files
from pathlib import Path
from string import Template

from hipgraph.cli.files import reported
from hipgraph.cli.terminal import say
from hipgraph.errors import HipgraphError
from hipgraph.plugin import API_VERSION

# Engines that the project publishes, whether or not they are installed, and the prefixes of its op and knob ids.
_RESERVED = ("cudnn", "cupy", "global", "hipgraph", "numpy", "opencl")
_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "engine.py": "hipgraph_$word/__init__.py",
    "test.py": "tests/test_$word.py",
}


def new_provider(args: Namespace) -> None:
    """Write a working provider, with an engine called NAME, into the new folder NAME."""
    name, folder = args.name, Path(args.name)
    if not re.fullmatch(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*", name) or len(name) > 64:
        rule = "up to 64 lowercase letters and digits, starting with a letter, with - or _ between words"
        raise HipgraphError(f"{name!r} cannot name a provider: use {rule}", "BAD_PARAM")
    if name in _RESERVED:
        raise HipgraphError(f"the name {name!r} is reserved, as are all of {', '.join(_RESERVED)}", "BAD_PARAM")
    if folder.exists() or folder.is_symlink():
        raise HipgraphError(f"{name!r} already exists here; move it, or choose another name", "BAD_PARAM")
    word = name.replace("-", "_")
    values = {"name": name, "word": word, "Word": word.title().replace("_", ""), "api_version": API_VERSION}
    with reported("write", name):
        folder.mkdir()
        try:
            for source, target in _FILES.items():
                text = (files("hipgraph.cli") / "provider_template" / f"{source}.in").read_text("utf-8")
                path = folder / Template(target).substitute(values)
                path.parent.mkdir(exist_ok=True)
                path.write_text(Template(text).substitute(values), "utf-8")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    say(f"wrote {name}/, with the engine in {name}/hipgraph_{word}/__init__.py. Next, in this environment:")
    say(f"  python -m pip install -e ./{name}")
    say(f"  hipgraph conformance --engine {name}")
