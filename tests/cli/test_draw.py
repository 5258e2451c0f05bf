"""Pictures are well-formed, say what the graph says, and keep their boxes apart."""

from itertools import combinations
from xml.etree import ElementTree

import pytest

import hipgraph as hg
from hipgraph.drawing.figure import figure_of
from hipgraph.drawing.layout import arrange
from hipgraph.testing import cases

SVG = "{http://www.w3.org/2000/svg}"


def found(picture, kind):
    """The lines of text of each element of one class."""
    elements = ElementTree.fromstring(picture).findall(f".//*[@class='{kind}']")
    return [[text.text for text in element.iter(f"{SVG}text")] for element in elements]


def block(name="x"):
    g = hg.Graph(name, io_data_type="float")
    y = g.relu(g.conv_fprop(g.tensor((1, 2, 6, 6), name=name), g.tensor((4, 2, 3, 3), name="w"), name=name), name="act")
    g.conv_fprop(y, g.tensor((3, 4, 3, 3), name="v"), name="head").set_output().set_name("y")
    return g


def test_the_command_draws_ops_names_dims_and_types(cli, tmp_path):
    block().save("block.json")
    assert cli("draw", "block.json", "block.svg") == (0, "", "")
    picture = (tmp_path / "block.svg").read_text()
    assert found(picture, "node") == [["ConvFprop", "x"], ["Pointwise:RELU_FWD", "act"], ["ConvFprop", "head"]]
    assert found(picture, "input") == [["x", "fp32 1x2x6x6"], ["w", "fp32 4x2x3x3"], ["v", "fp32 3x4x3x3"]]
    assert found(picture, "virtual") == [["fp32 1x4x4x4"]] * 2
    assert found(picture, "output") == [["y", "fp32 1x3x2x2"]]
    outcome = cli("draw", "block.json", "absent/block.svg")
    assert (outcome.code, "cannot write" in outcome.err) == (2, True)


def test_an_engine_shows_what_it_fuses(cli, tmp_path, engine):
    block().save("block.json")
    assert cli("draw", "block.json", "block.svg", "--engine", engine).code == 0
    picture = (tmp_path / "block.svg").read_text()
    assert [lines[2].partition(",")[0] for lines in found(picture, "node")] == [engine] * 3
    assert len(found(picture, "fused")) == (0 if engine == "numpy" else 1)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("</text><script>&\"'", "</text><script>&\"'"),
        ("a\0\x1b\n\u202e\uffff", r"a\x00\x1b\n\u202e\uffff"),
        ("卷积", "卷积"),
    ],
)
def test_names_stay_text(name, shown):
    g = block(name)
    g.custom_op(name, g.outputs)
    picture = g._repr_svg_()
    tags = {element.tag.removeprefix(SVG) for element in ElementTree.fromstring(picture).iter()}
    assert tags == {"svg", "rect", "text", "g", "path", "title"}
    assert found(picture, "input")[0][0] == found(picture, "node")[0][1] == found(picture, "node")[-1][0] == shown


def test_an_invalid_graph_is_drawn_and_left_as_it_was():
    g = hg.Graph()
    first = g.neg(g.tensor(name="x"))
    g.nodes[0].inputs["in_0"] = g.abs(first)
    assert len(found(g._repr_svg_(), "node")) == 2
    assert [tensor.uid for tensor in g.tensors] == [None] * 3
    assert found(hg.Graph()._repr_svg_(), "node") == []


def test_long_edges_do_not_make_a_large_graph_quadratic():
    g = hg.Graph(io_data_type="float")
    skips = [g.tensor((4,))]
    for _ in range(500):
        skips.append(g.neg(skips[-1]))
    y = skips.pop()
    while skips:
        y = y + skips.pop()
    picture = g._repr_svg_()
    assert len(found(picture, "node")) == 1000
    assert len(found(picture, "repeat")) > 400
    assert picture.count("<path") < 4000


@pytest.mark.parametrize("name", list(cases.ALL)[::9])
def test_boxes_never_overlap(name):
    figure = figure_of(cases.ALL[name]()[0].nodes, {})
    arrange(figure)
    for a, b in combinations(figure.boxes, 2):
        assert abs(a.x - b.x) > (a.width + b.width) / 2 or abs(a.y - b.y) > (a.height + b.height) / 2
    assert all(edge.source.y < edge.target.y for edge in figure.edges)
