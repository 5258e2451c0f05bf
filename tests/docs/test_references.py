"""What the manual points to exists: files, headings, methods, arguments and benchmark rows."""

import ast
import inspect
import re
import shlex
import sys
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
from docs.manual import PAGES, ROOT, blocks, prose
from needs import need_module

import hipgraph as hg

INSTALLED = Path(hg.__file__).parents[1]
every_page = pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)


def links(page):
    """The file and the anchor of each link that stays in the repository."""
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in targets]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    assert [
        (to, anchor) for to, anchor in links(page) if not to.exists() or (anchor and anchor not in anchors(to))
    ] == []


def test_the_readme_links_every_page():
    assert set(PAGES.values()) - {to for to, _ in links(ROOT / "README.md")} == {ROOT / "README.md"}


@every_page
def test_the_files_that_are_named_exist(page):
    paths = re.findall(
        r"(?<![\w/.~-])(?:\.ci|benchmarks|docs|examples|hipgraph|plugins|scripts|tests)/[\w/.]*\w",
        page.read_text("utf-8"),
    )
    assert [path for path in paths if not ((INSTALLED if path.startswith("hipgraph/") else ROOT) / path).exists()] == []


@every_page
def test_the_methods_that_are_named_exist(page):
    g = hg.Graph(io_data_type="float")
    y = g.relu(g.tensor((1,))).set_output()
    owners = {"g": g, "hg": hg, "plan": g.build("numpy"), "t": y}
    names = re.findall(r"`(g|hg|plan|t)\.(?!onnx)(\w+)", prose(page))
    assert [(owner, name) for owner, name in names if not hasattr(owners[owner], name)] == []


def signatures():
    """Each `g.method(...)` in the blocks of the op reference, where `name=` alone is an option that may be left out."""
    for block in blocks(PAGES["ops.md"]):
        for name, parameters in re.findall(r"\bg\.(\w+)\(([^)]*)\)", block.code):
            parameters = re.sub(r"=(?=,|$)", "=...", parameters.removesuffix(", ..."))
            yield pytest.param(name, ast.parse(f"def f({parameters}): ...").body[0].args, id=name)


@pytest.mark.parametrize(("name", "stated"), list(signatures()))
def test_the_op_reference_has_the_real_signatures(name, stated):
    method = getattr(hg.Graph(), name)
    real = {key: parameter.default for key, parameter in inspect.signature(method).parameters.items()}
    typed = hg.Graph.sdpa_backward if name == "sdpa" else method  # they share their options
    for options in get_args(get_type_hints(typed).get("options")):
        real |= dict.fromkeys(get_type_hints(options))
    assert [argument.arg for argument in stated.args] == list(real)[: len(stated.args)]
    optional = [*stated.args[len(stated.args) - len(stated.defaults) :], *stated.kwonlyargs]
    for argument, default in zip(optional, [*stated.defaults, *stated.kw_defaults], strict=True):
        if real[argument.arg] is not None and ast.unparse(default) != "...":  # None leaves the default to the op
            assert str(ast.literal_eval(default)) == str(real[argument.arg]), argument.arg


def benchmark_commands():
    text = "".join(page.read_text("utf-8") for page in PAGES.values())
    return re.findall(r"python -m benchmarks (--[^`#\n]*)", text.replace("ROW...", "maxpool"))


@pytest.mark.parametrize("options", benchmark_commands())
def test_benchmark_commands_name_real_options_and_rows(options, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["benchmarks", *shlex.split(options)])
    assert need_module("benchmarks.__main__").parse_arguments().rows


def test_nothing_installs_hipgraph_by_name():
    """It is not on PyPI, so pip would fetch a stranger's package. A path or an address must come with the name."""
    sources = [*INSTALLED.glob("hipgraph/**/*.py"), *INSTALLED.glob("hipgraph/**/*.in"), *ROOT.glob("plugins/*/*/*.py")]
    files = [*PAGES.values(), *sources, *ROOT.glob("scripts/*.py"), *ROOT.glob("examples/*.py")]
    by_name = re.compile(r"""pip install\b[^#\n]*[ '"]hipgraph[\w-]*+(\[.*?\])?+(?! @)""")
    assert by_name.search("pip install -U 'hipgraph-cupy[rocm]'")
    assert [file for file in files if by_name.search(file.read_text("utf-8"))] == []
