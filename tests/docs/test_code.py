"""The code of each page runs as it is printed, from top to bottom, in an empty folder."""

import json
import re
import shlex
import shutil
import subprocess
import tomllib

import pytest
from docs.manual import PAGES, blocks
from docs.settings import SWAPS, setting_of
from needs import need

from hipgraph.cli import main

ELSEWHERE = {
    "providers.md": "tests/vendor/test_wheels.py installs its providers",
    "ops.md": "test_references.py checks its blocks, which are signatures",
}
# .ci/release runs those that install. The others take minutes, so test_references.py checks what they name.
SLOW_COMMANDS = (
    "pip install ",
    "python3 scripts/dev.py ",
    "python -m benchmarks",
    "python scripts/",
    "python benchmarks/",
)


def needs_gpu(block):
    return block.language == "python" and re.search(r'import cupy|"cupy"|"cuda', re.sub("#.*", "", block.code))


def pages():
    for name, page in PAGES.items():
        if blocks(page) and name not in ELSEWHERE:
            yield pytest.param(page, False, id=name)
            if any(map(needs_gpu, blocks(page))):
                yield pytest.param(page, True, id=f"{name}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "on_gpu"), list(pages()))
def test_page(page, on_gpu, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with setting_of(page.name, on_gpu) as names:
        for block in blocks(page):
            if on_gpu or not needs_gpu(block):
                run(page, block, names, capsys)


def run(page, block, names, capsys):
    code = block.code
    for printed, here in SWAPS.items():
        code = code.replace(printed, here)
    if block.language == "python":
        exec(compile("\n" * block.line + code, page, "exec"), names)
    elif block.language == "sh":
        for line in code.splitlines():
            if not line.startswith(SLOW_COMMANDS):
                assert shell(line) == 0, capsys.readouterr().err
    elif code.startswith("$ "):
        command, output = code[2:].split("\n", 1)
        capsys.readouterr()
        shell(command)
        assert without_numbers(capsys.readouterr().out) == without_numbers(output)
    else:
        {"json": json.loads, "toml": tomllib.loads, "text": str, "": no_command}[block.language](code)


def shell(line):
    program, *words = shlex.split(line, comments=True)
    if program == "hipgraph":
        return main(words)
    need(shutil.which(program), f"{program} is not installed")
    return subprocess.run([program, *words]).returncode


def without_numbers(text):
    return re.sub(r"-?\d[\d.]*(e-?\d+)?", "#", text)


def no_command(code):
    assert not re.match(r"hipgraph|python|pip|import", code), "mark the block as sh or python, so that it is run"
