"""Nothing that the builder is given goes unused."""

from dataclasses import replace

import pytest

import hipgraph as hg


def experts(g, **options):
    return g.moe_grouped_matmul(
        g.tensor((1, 4, 4)), g.tensor((2, 4, 4)), g.tensor((2, 1, 1), data_type="int32"), **options
    )


MISTAKES = {
    "sdpa_backward takes no argument 'sink_token'": lambda g, x: g.sdpa_backward(x, x, x, x, x, x, sink_token=x),
    "sdpa takes no argument 'is_causal'": lambda g, x: g.sdpa(x, x, x, is_causal=True),
    "softmax takes no argument 'dim'": lambda g, x: g.softmax(x, dim=1),
    "pointwise takes no argument 'dim'": lambda g, x: g.relu(x, dim=x.dim),
    "conv_fprop takes no argument 'output_dim'": lambda g, x: g.conv_fprop(x, x, output_dim=x.dim),
    "resample takes no argument 'ceil_mode'": lambda g, x: g.max_pool(x, 2, ceil_mode=True),
    "seed and offset need dropout_probability": lambda g, x: g.sdpa(x, x, x, seed=3),
    "mode none takes no top_k": lambda g, x: experts(g, top_k=99),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_an_argument_with_no_effect_is_refused(g, message):
    with pytest.raises(hg.InvalidGraphError, match=message):
        MISTAKES[message](g, g.tensor((1, 1, 4, 4)))
    assert not g.nodes


def test_a_file_may_carry_top_k_in_any_mode(g):
    node = experts(g).set_output().producer
    node.op = replace(node.op, top_k=2)
    assert hg.load(g.to_binary()).validate().nodes[0].op.top_k == 2


@pytest.mark.parametrize("flag", ["causal_mask", "causal_mask_bottom_right"])
def test_a_causal_flag_with_a_wider_bound_is_declined(g, flag):
    x = g.tensor((1, 1, 4, 4))
    node = g.sdpa(x, x, x, right_bound=2)[0].set_output().producer
    node.op = replace(node.op, **{flag: True})
    with pytest.raises(hg.NotSupportedError, match="a causal mask with right_bound=2"):
        g.build("numpy")
