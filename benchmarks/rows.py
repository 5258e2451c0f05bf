"""The workloads. `ROWS[name].graph()` gives one's hipgraph graph, and needs no PyTorch."""

from benchmarks import families, models
from benchmarks.row import Index, Labels, Row, Tokens


def conv_relu(channels, size, stride=1, groups=1):
    return lambda net, x: net.relu(net.conv(x, channels, size, stride, groups))


def depthwise_relu6(channels, size=3, stride=1):
    return lambda net, x: net.relu6(net.conv(x, channels, size, stride, groups=channels))


def linear_gelu(features):
    return lambda net, x: net.gelu(net.linear(x, features))


def conv1_add_relu(net, x, residual):
    return net.relu(net.conv(x, 256, 1) + residual)


def bn_add_relu(net, x, residual):
    return net.relu(net.batch_norm(x) + residual)


def add_relu(net, a, b):
    return net.relu(a + b)


def matmul(net, a, b):
    return a @ b


def max_pool(net, x):
    return net.max_pool(x)


def pool_unpool(net, x, other):
    y, index = net.pool(x)
    return y, net.unpool(other, index)


def pool_with_index(net, x):
    return net.pool(x, "window")


def unpool(net, x, index):
    return net.unpool(x, index, "window")


def layer_norm(net, x):
    return net.layer_norm(x)


def softmax(net, x):
    return net.softmax(x)


def images(batch, size=224):
    return [(batch, 3, size, size)]


def _nchw(name, work, inputs):
    return Row(name, work, inputs, "float32", channels_last=False)


_POOLED = [(16, 64, 256, 256), (16, 64, 128, 128)]
_UNPOOLED = [(8, 64, 56, 56), Index((8, 64, 56, 56))]

GROUPS = {
    # The best peer is at least twice the floor.
    "open": [
        families.max_pool_train("maxpool-train", (64, 64, 112, 112)),
        Row("pool-unpool-nhwc", pool_unpool, _POOLED),
        families.batch_norm_backward("drelu-bn-backward", (64, 256, 56, 56), relu=True),
        Row("depthwise3", depthwise_relu6(144), [(64, 144, 56, 56)]),
        Row("depthwise7", lambda net, x: net.conv(x, 96, 7, groups=96), [(64, 96, 56, 56)]),
        Row("grouped3", conv_relu(128, 3, groups=32), [(64, 128, 56, 56)]),
        Row("stem7", conv_relu(64, 7, stride=2), images(64)),
        Row("conv3-c64", conv_relu(64, 3), [(64, 64, 56, 56)]),
        Row("resnet50-b1", models.resnet50, images(1)),
        Row("resnet50-b64", models.resnet50, images(64)),
        Row("mobilenetv2-b1", models.mobilenetv2, images(1)),
        Row("mobilenetv2-b64", models.mobilenetv2, images(64)),
        Row("vit-b16-b1", models.vit_b16, images(1)),
        Row("segnet-b8", models.segnet, images(8, 352)),
    ],
    # The best peer is close to the floor.
    "tight": [
        Row("maxpool", max_pool, [(64, 64, 112, 112)]),
        Row("pool-unpool-nchw", pool_unpool, _POOLED, "float32", channels_last=False),
        Row("bn-add-relu", bn_add_relu, [(64, 256, 56, 56)] * 2),
        families.batch_norm_train("bn-train-relu", (64, 256, 56, 56), relu=True),
        families.add_rms_norm("add-rmsnorm", (16384, 4096)),
        families.conv_backward("depthwise-backward", (64, 144, 56, 56), groups=144),
        Row("conv1-add-relu", conv1_add_relu, [(64, 64, 56, 56), (64, 256, 56, 56)]),
        Row("conv3-c256", conv_relu(256, 3), [(64, 256, 14, 14)]),
        families.conv_backward("conv3-backward", (64, 128, 28, 28)),
        Row("matmul-gelu", linear_gelu(4096), [(8192, 4096)], "bfloat16"),
        families.attention_causal("attention-causal", (4, 32, 4096, 128)),
        families.attention_decode("attention-decode", (16, 32, 8192, 128)),
    ],
    # Nothing is tuned on these, so they show whether the schedules are general.
    "untuned": [
        Row("conv3-odd", conv_relu(88, 3), [(17, 40, 37, 53)], "bfloat16"),
        Row("conv3-nchw-f32", conv_relu(96, 3, stride=2), [(17, 48, 45, 45)], "float32", channels_last=False),
        Row("depthwise5-odd", depthwise_relu6(120, 5, stride=2), [(17, 120, 57, 57)]),
        Row("maxpool-nchw-odd", max_pool, [(17, 35, 111, 113)], channels_last=False),
        Row("bn-add-relu-small", bn_add_relu, [(3, 37, 29, 31)] * 2, "float32", channels_last=False),
        Row("matmul-odd", linear_gelu(1530), [(2345, 1001)]),
        Row("matmul-f32", linear_gelu(1024), [(2048, 1024)], "float32"),
        Row("layernorm-small", layer_norm, [(197, 768)], "float32"),
        Row("layernorm-large", layer_norm, [(16384, 4096)], "bfloat16"),
        Row("softmax-small", softmax, [(17, 1000)], "float32"),
        Row("softmax-large", softmax, [(8192, 5001)]),
        Row("resnet18-b3-nchw-f32", models.resnet18, images(3), "float32", channels_last=False),
        Row("resnet18-b17-bf16", models.resnet18, images(17, 176), "bfloat16"),
        Row("convnext-t-b3-nchw", models.convnext_tiny, images(3, 264), channels_last=False),
        Row("convnext-t-b17-bf16", models.convnext_tiny, images(17, 160), "bfloat16"),
        _nchw("efficientnet-b0-b3-nchw-f32", models.efficientnet_b0, images(3, 201)),
        Row("efficientnet-b0-b17", models.efficientnet_b0, images(17, 260)),
        Row("bert-b3-s211-f32", models.bert_base, [Tokens((3, 211))], "float32"),
        Row("bert-b17-s200-bf16", models.bert_base, [Tokens((17, 200))], "bfloat16"),
        Row("resnet50-train-b17", models.resnet50, [*images(17, 176), Labels((17,))], is_training=True),
    ],
    "cpu": [
        Row("cpu-pool", pool_with_index, [(8, 64, 112, 112)], "float32"),
        Row("cpu-unpool", unpool, _UNPOOLED, "float32"),
        Row("cpu-pool-uint8", pool_with_index, [(8, 64, 112, 112)], "uint8"),
        Row("cpu-unpool-uint8", unpool, _UNPOOLED, "uint8"),
        Row("cpu-bn-add-relu", bn_add_relu, [(8, 256, 56, 56)] * 2, "float32"),
        Row("cpu-depthwise3", depthwise_relu6(144), [(8, 144, 56, 56)], "float32"),
        Row("cpu-conv3-c64", conv_relu(64, 3), [(1, 64, 56, 56)], "float32"),
        Row("cpu-conv3-c256", conv_relu(256, 3), [(1, 256, 14, 14)], "float32"),
        Row("cpu-resnet50-b1", models.resnet50, images(1), "float32"),
        Row("cpu-mobilenetv2-b1", models.mobilenetv2, images(1), "float32"),
        Row("cpu-mobilenetv2-int8-b1", models.mobilenetv2, images(1), "float32", is_quantized=True),
    ],
    "cpu-untuned": [
        _nchw("cpu-pool-nchw-odd", pool_with_index, [(5, 37, 111, 113)]),
        _nchw("cpu-unpool-nchw-odd", unpool, [(5, 37, 55, 57), Index((5, 37, 55, 57))]),
        _nchw("cpu-bn-add-relu-nchw-odd", bn_add_relu, [(5, 83, 61, 59)] * 2),
        Row("cpu-depthwise5-odd", depthwise_relu6(120, 5, stride=2), [(5, 120, 57, 57)], "float32"),
        _nchw("cpu-depthwise5-nchw-odd", depthwise_relu6(120, 5, stride=2), [(5, 120, 57, 57)]),
        _nchw("cpu-conv3-nchw-odd", conv_relu(88, 3), [(3, 40, 37, 53)]),
        _nchw("cpu-resnet18-b3-nchw", models.resnet18, images(3)),
        Row("cpu-mobilenetv2-b4-160", models.mobilenetv2, images(4, 160), "float32"),
        Row("cpu-segnet-small", models.small_segnet, images(2, 96), "float32"),
        Row("cpu-matmul-2048", matmul, [(2048, 2048)] * 2, "float32"),
        Row("cpu-matmul-odd", matmul, [(1000, 3000), (3000, 777)], "float32"),
        Row("cpu-matvec", matmul, [(4096, 4096), (4096, 1)], "float32"),
        Row("cpu-tiny", add_relu, [(1, 256)] * 2, "float32"),
        Row("cpu-conv3-int8", conv_relu(64, 3), [(1, 64, 56, 56)], "uint8", is_quantized=True),
        Row("cpu-depthwise3-int8", depthwise_relu6(144), [(8, 144, 56, 56)], "uint8", is_quantized=True),
        Row("cpu-resnet18-int8-b1", models.resnet18, images(1), "float32", is_quantized=True),
    ],
    "families": families.rows("cuda"),
    "cpu-families": families.rows("cpu"),
}
ROWS = {row.name: row for rows in GROUPS.values() for row in rows}

# The sets of rows whose ratios are averaged.
MEANS = GROUPS | {
    "float memory-bound cpu": [ROWS[f"cpu-{name}"] for name in ("pool", "unpool", "bn-add-relu", "depthwise3")]
}

# The ratio that each GPU row aims for.
TARGETS = {
    **{row.name: 1.0 for row in GROUPS["tight"]},
    **{row.name: 0.9 for row in GROUPS["untuned"]},
    "maxpool-train": 4.3,
    "pool-unpool-nhwc": 2.3,
    "drelu-bn-backward": 1.6,
    "depthwise3": 1.9,
    "depthwise7": 2.5,
    "grouped3": 1.7,
    "stem7": 2.0,
    "conv3-c64": 1.3,
    "resnet50-b1": 1.75,
    "resnet50-b64": 1.6,
    "mobilenetv2-b1": 2.0,
    "mobilenetv2-b64": 3.0,
    "vit-b16-b1": 1.5,
    "segnet-b8": 2.0,
    "pool-unpool-nchw": 1.5,
    "bn-train-relu": 1.05,
    "depthwise-backward": 1.3,
    "conv1-add-relu": 1.08,
}
