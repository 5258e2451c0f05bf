"""Which stages the CuPy provider's target fuses and turns about. Other tests check their results."""

import numpy as np
import pytest
from needs import need_module

import hipgraph as hg
from hipgraph import compiler
from hipgraph.plugin import GraphView


@pytest.fixture
def stages_of():
    need_module("triton")
    traits = {"cores": 132, "shared_bytes": 232448, "warp_size": 32, "cache_bytes": 50 * 2**20}
    gpu = need_module("hipgraph_cupy.gpu").Gpu(architecture="sm_90", **traits)
    return lambda graph: compiler.fused_stages(GraphView.of(graph), gpu)


def image(g, batch, channels, size):
    return g.tensor((batch, channels, size, size), (size * size * channels, 1, size * channels, channels), "half")


def conv(g, x, filters, size=1, channels=None, **attributes):
    weight = g.constant(np.ones((filters, channels or x.dim[1], size, size), np.float16))
    return g.conv_fprop(x, weight, padding=size // 2, **attributes)


@pytest.mark.parametrize(("is_kept", "count"), [(False, 1), (True, 2)])
def test_a_depthwise_convolution_takes_in_an_expansion_that_nothing_else_reads(stages_of, is_kept, count):
    g = hg.Graph()
    wide = g.relu(conv(g, image(g, 8, 24, 56), 144)).set_output(is_kept)
    conv(g, wide, 144, 3, channels=1).set_output()
    assert len(stages_of(g)) == count


def test_a_shortcut_is_summed_beside_its_branch(stages_of):
    g = hg.Graph()
    g.relu(conv(g, image(g, 8, 64, 28), 256) + conv(g, image(g, 8, 128, 56), 256, stride=2)).set_output()
    (stage,) = stages_of(g)
    assert len(stage.reductions) == 2


@pytest.mark.parametrize(("batch", "directions"), [(64, [False, True, False]), (1, [False] * 3)])
def test_kernels_turn_about_only_if_their_data_outgrows_the_cache(stages_of, batch, directions):
    g = hg.Graph()
    conv(g, conv(g, conv(g, image(g, batch, 128, 56), 128), 128), 128).set_output()
    assert [stage.is_backward for stage in stages_of(g)] == directions


def test_tokens_made_from_an_image_keep_their_features_adjacent(stages_of):
    g = hg.Graph()
    tokens = g.transpose(g.reshape(conv(g, image(g, 2, 64, 14), 96), (2, 96, 196)), (0, 2, 1))
    stream = g.concat([g.tensor((2, 1, 96), data_type="half"), tokens], 1)
    g.softmax(stream + g.softmax(stream) @ g.constant(np.ones((96, 96), np.float16))).set_output()
    wide = [buffer for stage in stages_of(g) for buffer in stage.writes if buffer.tensor.dim == (2, 197, 96)]
    assert {buffer.tensor.stride[-1] for buffer in wide} == {1}
    assert len(wide) > 1


@pytest.mark.parametrize(("batch", "factors", "count"), [(2, (2, 2, 2), 1), (2, (2, 3, 2), 2), (512, (2, 2, 2), 3)])
def test_small_products_of_one_input_become_one_if_their_epilogues_are_alike(stages_of, batch, factors, count):
    g = hg.Graph()
    x = image(g, batch, 64, 28)
    for filters, factor in zip((32, 16, 48), factors, strict=True):
        g.max_pool(g.tanh(conv(g, x, filters) * factor), 3, 1).set_output()
    assert sum(stage.is_contraction for stage in stages_of(g)) == count


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "copies"),
    [(999, 512, 1000, 0), (999, 511, 1000, 1), (999, 511, 1001, 2), (99, 51, 101, 0), (9999, 511, 64, 0)],
)
def test_operands_without_aligned_runs_are_copied_if_that_pays(stages_of, rows, depth, columns, copies):
    g = hg.Graph(io_data_type="half")
    (g.tensor((rows, depth)) @ g.tensor((depth, columns))).set_output()
    assert len(stages_of(g)) == 1 + copies


@pytest.mark.parametrize(("filters", "width", "sweeps"), [(64, 64, 2), (64, 1, 1)])
def test_only_a_weight_gradient_for_plain_code_sums_patches_of_pixels(stages_of, filters, width, sweeps):
    g = hg.Graph(io_data_type="half")
    g.conv_wgrad(g.tensor((8, filters, 1000)), g.tensor((8, width, 1006)), output_dim=(filters, 1, 7)).set_output()
    assert len(stages_of(g)[0].reductions[0].attr[1]) == sweeps
