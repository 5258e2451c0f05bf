"""A custom op runs on the engine that claims its id."""

import numpy as np
import pytest
from runtime.mocks import whole

import hipgraph as hg
from hipgraph import ops
from hipgraph.plugin import Engine, Step, Support


class Acme(Engine):
    """`acme.mix` gives a + n b and a - n b, where n is the first byte of its data."""

    name, attribute_types = "acme", (ops.CustomOp,)

    def support(self, node, graph, device):
        return Support.yes(1) if node.op.custom_op_id == "acme.mix" else Support.no("the id is not Acme's")

    def build(self, part, device):
        (node,) = part.nodes

        def work(memory, stream):
            a, b, total, difference = (memory[tensor] for tensor in node.tensors)
            total[...], difference[...] = a + node.op.data[0] * b, a - node.op.data[0] * b

        return [Step("mix", list(node.inputs.values()), list(node.outputs.values()), work)]


def mixing(custom_op_id):
    g = hg.Graph(io_data_type="float")
    x = g.tensor((4, 6), name="x")
    total, difference = (t.set_dim(x.dim) for t in g.custom_op(custom_op_id, [x, g.abs(x)], 2, data=b"\x03"))
    (total * difference).set_output().set_name("y")
    return hg.load(g.to_binary())


def test_it_runs_between_ordinary_nodes(install):
    install(Acme())
    plan, x = mixing("acme.mix").build(), whole(4, 6)
    assert plan.engines == ["numpy", "acme"]
    np.testing.assert_array_equal(plan(x=x)["y"], -8 * x**2)


def test_an_id_that_no_engine_claims_is_refused(install):
    install(Acme())
    with pytest.raises(hg.NotSupportedError, match=r"(?s)custom_op.*the id is not Acme's"):
        mixing("other.mix").build()
