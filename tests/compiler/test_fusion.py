"""How many kernels a graph becomes. Their results are checked in tests/ops."""

import numpy as np
import pytest
from needs import need_module

import hipgraph as hg
from hipgraph import compiler
from hipgraph.plugin import GraphView

TARGETS = {
    "gpu": compiler.Target(True, 132, has_byte_dot=True),
    "cpu": compiler.Target(False, 2, 64, has_byte_dot=True),
}
IMAGE = (8, 32, 16, 16), (8192, 1, 512, 32)


def constant(g, *dim):
    return g.constant(np.ones(dim, np.float32))


def layernorm(g):
    return g.layernorm(g.tensor((64, 768)), g.tensor((768,)), g.tensor((768,)), forward_phase="training")


def add_and_layernorm(g):
    total = g.tensor((64, 768)) + g.tensor((64, 768))
    return total, g.layernorm(total, constant(g, 768), constant(g, 768))[0]


def softmax(g):
    return [g.softmax(g.tensor((64, 1000)) * 0.125)]


def softmax_across_channels(g):
    return [g.softmax(g.tensor((8, 21, 16, 16)), axis=1)]


def softmax_from_its_parts(g):
    x = g.tensor((512, 1000))
    e = g.exp(x - g.reduction(x, "max", -1))
    return [e / g.reduction(e, "add", -1)]


def residual_block(g):
    y = g.conv_fprop(x := g.tensor(*IMAGE), constant(g, 32, 32, 1, 1), bias=constant(g, 32))
    return [g.relu(g.batchnorm_inference_variance_ext(y, *(constant(g, 32) for _ in range(4))) + x)]


def linear_with_transposed_weight(g):
    return [g.transpose(g.gelu(g.tensor((4, 64, 96)) @ g.transpose(constant(g, 128, 96))), (0, 2, 1))]


def pool_and_unpool(g):
    y, index = g.resample(g.relu(g.tensor(*IMAGE)), "maxpool", 2, generate_index=True)
    return y, g.max_unpool(y, index, 2)


def quantized_pool(g):
    x = g.tensor(*IMAGE, "uint8", quantization=hg.Quantization(0.5, 3))
    return [g.max_pool(x, 3, 2, 1).set_quantization(hg.Quantization(0.25, 7))]


def quantized_block(g, weight=(32, 32, 3, 3), op="conv_fprop"):
    x = g.tensor(*IMAGE, "uint8", quantization=hg.Quantization(0.5, 3))
    w = g.constant(np.ones(weight, np.uint8), quantization=hg.Quantization(0.1, 130))
    y = g.bias(getattr(g, op)(x, w, padding=1), g.constant(np.ones(32, np.int32), quantization=hg.Quantization(0.05)))
    return [(g.relu(y).set_quantization(hg.Quantization(0.3)) + x).set_quantization(hg.Quantization(0.25, 7))]


def quantized_depthwise(g):
    return quantized_block(g, (32, 1, 3, 3))


def quantized_transposed(g):
    return quantized_block(g, op="conv_dgrad")


def quantized_linear(g):
    x = g.tensor((64, 96), data_type="int8", quantization=hg.Quantization(0.5, 3))
    w = g.constant(np.ones((48, 96), np.int8), quantization=hg.Quantization(np.arange(1, 49), 0, 0))
    return [(x @ g.transpose(w)).set_quantization(hg.Quantization(0.25, 7))]


QUANTIZED_PRODUCTS = [quantized_block, quantized_depthwise, quantized_transposed, quantized_linear]


def embedding(g):
    return [g.gather(constant(g, 100, 64), g.tensor((4, 9), data_type="int64")) + g.tensor((9, 64))]


def siblings(g):
    return g.tanh(x := g.tensor(*IMAGE)), g.sigmoid(x)


def stages_of(build, target):
    g = hg.Graph(io_data_type="float")
    for tensor in build(g):
        tensor.set_output()
    return compiler.fused_stages(GraphView.of(g).pruned(), TARGETS[target])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "build",
    [
        layernorm,
        add_and_layernorm,
        softmax,
        softmax_across_channels,
        softmax_from_its_parts,
        residual_block,
        linear_with_transposed_weight,
        pool_and_unpool,
        quantized_pool,
        *QUANTIZED_PRODUCTS,
        embedding,
        siblings,
    ],
)
def test_it_is_one_kernel_that_stores_only_outputs(build, target):
    (stage,) = stages_of(build, target)
    assert all(buffer.is_external for buffer in stage.writes)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("build", QUANTIZED_PRODUCTS)
def test_a_quantized_product_reads_bytes_and_sums_integers(build, target):
    (stage,) = stages_of(build, target)
    summed = compiler.ir.postorder(stage.reductions)
    assert not any(expr.type.is_float for expr in summed)
    assert {expr.attr.tensor.data_type.itemsize for expr in summed if expr.op == "load"} == {1}
    assert any(expr.op == "byte_dot" for expr in summed) or build is quantized_depthwise


def test_a_quantized_network_keeps_bytes_between_its_kernels():
    def build(g):
        (y,) = quantized_block(g)
        pooled, index = g.resample(y, "maxpool", 2, generate_index=True)
        w = g.constant(np.ones((32, 32, 1, 1), np.int8), quantization=hg.Quantization(0.1))
        mixed = g.conv_fprop(pooled, w).set_quantization(hg.Quantization(0.3))
        total = (g.max_unpool(mixed, index, 2) + y).set_quantization(hg.Quantization(0.4))
        return [g.softmax(total, 1).set_quantization(hg.Quantization(1 / 256))]

    assert {buffer.data_type.itemsize for stage in stages_of(build, "cpu") for buffer in stage.writes} == {1}


def test_attention_takes_in_what_reads_its_result_and_its_statistics():
    def build(g):
        o, stats = g.sdpa(*(g.tensor((1, 2, 40, 16)) for _ in "qkv"), generate_stats=True)
        return [g.binary_select(o, 0, g.cmp_lt(g.broadcast_to(stats, o.dim), np.inf))]

    assert stages_of(build, "gpu")[-1].reductions


def test_an_index_that_stays_inside_takes_one_byte():
    def build(g):
        y, index = g.resample(g.tensor(*IMAGE), "maxpool", 2, generate_index=True)
        return [g.max_unpool(g.conv_fprop(y, constant(g, 32, 32, 1, 1)), index, 2)]

    pool = stages_of(build, "gpu")[0]
    assert sorted(str(buffer.data_type) for buffer in pool.writes) == ["float", "uint8"]


def test_a_long_sum_with_one_result_is_split():
    first, *_ = stages_of(lambda g: [g.reduction(g.tensor((1, 2**22)), "add", 1)], "gpu")
    assert first.writes[0].size >= TARGETS["gpu"].cores


@pytest.mark.parametrize("rows", [2**10, 2**22])
def test_index_width_follows_the_largest_offset(rows):
    dialect = pytest.importorskip("hipgraph_opencl.dialect").GPU
    (stage,) = stages_of(lambda g: [g.reduction(g.tensor((rows, 1024)), "max", 1)], "gpu")
    assert ("long point" in compiler.c_kernel(stage, TARGETS["gpu"], dialect).source) == (rows * 1024 > 2**31)


def test_no_text_of_the_users_reaches_the_source():
    def build(g):
        return [g.relu(g.tensor((8,), name="*/ marker"), name="marker").set_name('marker"')]

    dialect = pytest.importorskip("hipgraph_opencl.dialect").GPU
    (stage,) = stages_of(build, "gpu")
    assert "marker" not in compiler.c_kernel(stage, TARGETS["gpu"], dialect).source


def test_many_scalars_stay_within_the_bytes_of_arguments_that_opencl_promises():
    g = hg.Graph(io_data_type="double")
    y = g.tensor((8,))
    for _ in range(180):
        y = y + g.tensor(data_type="double").set_as_runtime_parameter()
    y.set_output()
    dialect, target = need_module("hipgraph_opencl.dialect").GPU, TARGETS["gpu"]
    kernels = [compiler.c_kernel(stage, target, dialect) for stage in compiler.fused_stages(GraphView.of(g), target)]
    assert sum(len(kernel.params) for kernel in kernels) == 180
    assert max(16 * len(kernel.tensors) + 8 * len(kernel.params) for kernel in kernels) <= 1024
