"""Uids, names, order, descriptions and engine ids."""

import numpy as np
import pytest

import hipgraph as hg
from hipgraph.graph.node import Node
from hipgraph.ops import Pointwise, PointwiseMode


def link(g, source, target, name):
    """Adds an edge that the builder methods cannot make, as a file can."""
    g.attach(Node(Pointwise(PointwiseMode.NEG), {"in_0": source}, {"out_0": target}, name))


def test_results_are_virtual_until_they_are_outputs(g):
    x = g.tensor((2,))
    y = g.relu(x)
    z = g.neg(y)
    assert (x.is_virtual, y.is_virtual, g.outputs) == (False, True, [])
    y.set_output(True)
    z.set_output(True)
    assert g.validate().outputs == [y, z]


def test_inputs_leave_out_constants_scalars_and_unattached_tensors(g):
    x, rate, _ = g.tensor((2,)), g.scalar(1.0).set_as_runtime_parameter(), g.tensor((2,))
    (x * rate + g.constant(np.ones(2, np.float32)) - 1).set_output()
    assert g.inputs == [x, rate]


def test_a_constant_is_a_snapshot(g):
    array = np.ones(2, np.float32)
    constant = g.constant(array)
    array[:] = 7
    assert constant.data.tolist() == [1, 1]


def test_uids_are_the_smallest_unused_and_validating_gives_none(g):
    x = g.tensor((2, 1), uid=1)
    y = g.neg(x)
    z = g.neg(y).set_ragged_offset(offsets := g.tensor((3, 1, 1, 1), data_type="int32"))
    spare = g.tensor((2,))
    g.validate()
    assert y.uid is None
    g.assign_uids()
    assert [t.uid for t in (x, y, z, offsets, spare)] == [1, 0, 2, 3, None]


def test_a_duplicate_uid_names_both_tensors(g):
    g.add(g.tensor((2,), name="a", uid=0), g.tensor((2,), name="b", uid=0))
    with pytest.raises(hg.InvalidGraphError, match="duplicate uid 0: tensors 'a' and 'b'"):
        g.validate()


def test_an_unattached_tensor_is_not_checked(g):
    g.tensor((-1,), uid=0)
    y = g.neg(g.tensor((2,), uid=0))
    assert g.validate().attached_tensors == [*g.inputs, y]


def test_unnamed_nodes_and_tensors_get_hipdnns_names(g):
    w = g.tensor((1, 1, 1))
    convolved = g.conv_fprop(g.tensor((1, 1, 4), name="x"), w)
    activated = g.relu(convolved)
    _, index = g.resample(activated, "maxpool", 2, generate_index=True)
    assert [node.name for node in g.nodes] == ["ConvolutionFprop_0", "Pointwise_1", "ResampleFwd_2"]
    assert [t.name for t in (w, convolved, activated, index)] == [
        "ConvolutionFprop_0::W",
        "ConvolutionFprop_0::Y",
        "Pointwise_1::OUT_0",
        "ResampleFwd_2::Index",
    ]
    assert g.neg(activated, name="flip").name == "flip::OUT_0"


def test_sorting_is_first_in_first_out(g):
    x, a, b, c, d = (g.tensor((2,)) for _ in range(5))
    for source, target, name in [(a, b, "second of a"), (x, a, "a"), (c, d, "second of c"), (x, c, "c")]:
        link(g, source, target, name)
    assert [node.name for node in g.validate().nodes] == ["a", "c", "second of a", "second of c"]


def test_a_cycle_names_a_node_on_it(g):
    a, b, c = (g.tensor((2,)) for _ in range(3))
    for source, target, name in [(b, c, "downstream"), (a, b, "there"), (b, a, "back")]:
        link(g, source, target, name)
    with pytest.raises(hg.InvalidGraphError, match=r"cycle: pointwise '(there|back)'"):
        g.validate()


def test_a_node_that_reads_its_own_result_is_a_cycle(g):
    x = g.tensor((2,))
    link(g, x, x, "loop")
    with pytest.raises(hg.InvalidGraphError, match="cycle: pointwise 'loop'"):
        g.validate()


def test_two_producers_are_refused(g):
    x = g.tensor((2,))
    link(g, x, g.neg(x).set_name("y"), "again")
    with pytest.raises(hg.InvalidGraphError, match="'y' has two producers; the second is pointwise 'again'"):
        g.validate()


def test_disconnected_parts_are_accepted(g):
    results = [g.neg(g.tensor((n,))).set_output() for n in (2, 3)]
    assert g.validate().outputs == results


def test_a_graph_with_no_output_validates_but_does_not_build(g):
    g.neg(g.tensor((2,)))
    with pytest.raises(hg.InvalidGraphError, match="no output"):
        g.validate().build()


def test_a_refused_node_is_not_added(g):
    a, b = g.tensor((2,)), g.tensor((3,))
    with pytest.raises(hg.InvalidGraphError):
        g.add(a, b)
    assert (g.nodes, g.tensors, a.consumers) == ([], [a, b], [])


def test_a_copy_is_independent(g):
    y = g.neg(g.tensor((2,)))
    twin = g.copy()
    twin.inputs[0].set_dim((5,))
    twin.neg(twin.tensors[1])
    assert (g.validate().tensors[1], y.dim, y.consumers, len(g.nodes)) == (y, (2,), [], 1)
    assert twin.validate().tensors[2].dim == (5,)


def test_describe_shows_modes_and_unset_types():
    g = hg.Graph(io_data_type="bfloat16")
    g.reduction(g.tensor((2, 2)) @ g.tensor((2, 2)) + 1, "norm2", 0)
    assert g.describe() == "Matmul + Pointwise:ADD + Reduction:NORM2 [io=bf16, compute=unknown]"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("MIOPEN_ENGINE", 1563989756945604898),
        ("MIOPEN_ENGINE_DETERMINISTIC", -6748551569128940061),
        ("HIPBLASLT_ENGINE", 8768140637164053035),
        ("", 0),
    ],
)
def test_engine_ids_are_hipdnns(name, expected):
    assert hg.engine_id(name) == expected


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ("MIOPEN_ENGINE", 0x15B46865C717A122),
        ("0xA258541A6DAA1DE3", -6748551569128940061),
        ("-5", -5),
        (0, 0),
        ("", None),
        (None, None),
    ],
)
def test_the_preferred_engine_is_a_name_or_a_number(engine, expected):
    assert hg.Graph(preferred_engine=engine).preferred_engine_id == expected
