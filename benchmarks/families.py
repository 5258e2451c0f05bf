"""A small and a large row for every op family, and the training and attention rows at any size."""

from typing import NamedTuple

from benchmarks.row import Index, Offsets, Picks, Row, Wide


class Sizes(NamedTuple):
    image: tuple[int, int, int, int]  # N, C, H, W
    matrix: tuple[int, int]
    attention: tuple[int, int, int, int]  # B, H, S, D
    decode: tuple[int, int, int, int]  # B, H, keys, D; four heads share their keys
    experts: tuple[int, int, int, int]  # experts, tokens, K, N


GPU = {
    "small": Sizes((2, 64, 28, 28), (256, 768), (1, 8, 256, 64), (1, 8, 512, 64), (4, 256, 256, 512)),
    "large": Sizes((64, 128, 56, 56), (8192, 4096), (4, 16, 2048, 128), (16, 32, 4096, 128), (8, 16384, 2048, 4096)),
}
CPU = {
    "small": Sizes((1, 16, 14, 14), (32, 128), (1, 2, 64, 32), (1, 4, 128, 32), (2, 64, 32, 64)),
    "large": Sizes((4, 64, 56, 56), (1024, 1024), (1, 8, 512, 64), (4, 16, 2048, 64), (4, 1024, 512, 512)),
}


def conv_backward(name, image, data_type="float16", groups=1, wanted=(True, True)):
    """Of a 3x3 convolution that keeps the dims: dx, dw or both."""
    inputs = [image, image, (image[1], image[1] // groups, 3, 3)]
    return Row(name, lambda net, dy, x, w: net.conv_backward(dy, x, w, wanted), inputs, data_type)


def max_pool_train(name, image):
    def work(net, x, dy):
        y, index = net.max_pool_with_index(x)
        return y, net.max_pool_backward(dy, x, index)

    return Row(name, work, [image, _halved(image)])


def batch_norm_train(name, image, data_type="float16", relu=False):
    def work(net, x, scale, bias):
        y, *statistics = net.batch_norm_train(x, scale, bias)
        return net.relu(y) if relu else y, *statistics

    return Row(name, work, [image, Wide(image[1:2]), Wide(image[1:2])], data_type)


def batch_norm_backward(name, image, data_type="float16", relu=False):
    def saved(net, dy, x, scale, bias):
        return net.batch_norm_train(x, scale, bias)[1:]

    def work(net, dy, x, scale, bias, *statistics):
        if relu:
            dy = net.relu_backward(dy, net.batch_norm_again(x, scale, bias, *statistics))
        return net.batch_norm_backward(dy, x, scale, bias, *statistics)

    return Row(name, work, [image, image, Wide(image[1:2]), Wide(image[1:2])], data_type, saved=saved)


def add_rms_norm(name, matrix):
    def work(net, x, residual):
        total = x + residual
        return total, net.rms_norm(total)

    return Row(name, work, [matrix] * 2, "bfloat16")


def attention_causal(name, dim, data_type="bfloat16"):
    return Row(name, lambda net, *qkv: net.attention(*qkv, causal=True), [dim] * 3, data_type, channels_last=False)


def attention_decode(name, dim, data_type="bfloat16"):
    batch, heads, keys, depth = dim
    inputs = [(batch, heads, 1, depth), *[(batch, heads // 4, keys, depth)] * 2]
    return Row(name, lambda net, *qkv: net.attention(*qkv, causal=False), inputs, data_type, channels_last=False)


def rows(device: str) -> list[Row]:
    if device == "cpu":
        return [r for size in CPU for r in _rows(f"cpu-op-{{}}-{size}".format, CPU[size], "float32", "float32")]
    return [r for size in GPU for r in _rows(f"op-{{}}-{size}".format, GPU[size], "float16", "bfloat16")]


def _rows(name, sizes: Sizes, image_type: str, matrix_type: str) -> list[Row]:
    image, matrix, (experts, tokens, depth, width) = sizes.image, sizes.matrix, sizes.experts
    pooled, row, offsets = _halved(image), matrix[1:], Offsets((experts, 1, 1))

    def on_images(family, work, inputs, saved=None):
        return Row(name(family), work, inputs, image_type, saved=saved)

    def on_rows(family, work, inputs, saved=None):
        return Row(name(family), work, inputs, matrix_type, False, saved)

    return [
        on_images("conv", lambda net, x: net.conv(x, image[1], 3, bias=False), [image]),
        conv_backward(name("dgrad"), image, image_type, wanted=(True, False)),
        conv_backward(name("wgrad"), image, image_type, wanted=(False, True)),
        on_rows("matmul", lambda net, a, b: a @ b, [matrix, row * 2]),
        on_rows("pointwise", lambda net, a, b: a + b, [matrix] * 2),
        on_rows("sum-rows", lambda net, x: net.sum(x, 1), [matrix]),
        on_rows("sum-columns", lambda net, x: net.sum(x, 0), [matrix]),
        on_rows("softmax", _layer("softmax"), [matrix]),
        on_rows("gather", _layer("gather"), [matrix, Picks((2 * matrix[0],))]),
        on_rows("transpose", _layer("transpose"), [matrix]),
        on_images("pool", _layer("max_pool"), [image]),
        on_images(
            "pool-bwd", _layer("max_pool_backward"), [pooled, image], lambda net, dy, x: net.max_pool_with_index(x)[1:]
        ),
        on_images("unpool", lambda net, x, index: net.unpool(x, index, "window"), [pooled, Index(pooled)]),
        on_images("bn", _layer("batch_norm"), [image]),
        batch_norm_train(name("bn-train"), image, image_type),
        batch_norm_backward(name("bn-bwd"), image, image_type),
        on_rows("layernorm", _layer("layer_norm"), [matrix]),
        on_rows(
            "layernorm-bwd",
            _layer("layer_norm_backward"),
            [matrix, matrix, row, row],
            lambda net, dy, *operands: net.layer_norm_statistics(*operands),
        ),
        on_rows("rmsnorm", _layer("rms_norm"), [matrix]),
        on_rows(
            "rmsnorm-bwd",
            _layer("rms_norm_backward"),
            [matrix, matrix, row],
            lambda net, dy, *operands: net.rms_norm_statistics(*operands),
        ),
        attention_causal(name("attention"), sizes.attention, matrix_type),
        attention_decode(name("decode"), sizes.decode, matrix_type),
        on_rows(
            "attention-bwd",
            _layer("attention_backward"),
            [sizes.attention] * 4,
            lambda net, do, *qkv: net.attention_statistics(*qkv),
        ),
        Row(name("quantize"), _layer("quantize"), [matrix], "float32"),  # the one type that PyTorch's op takes
        on_rows("block-quantize", _layer("block_quantize"), [matrix]),
        on_rows("block-dequantize", _layer("block_dequantize"), [matrix], _layer("block_quantize")),
        on_rows("moe", _layer("moe"), [(1, tokens, depth), (experts, depth, width), offsets]),
        on_rows("moe-bwd", _layer("moe_backward"), [(1, tokens, width), (1, tokens, depth), offsets]),
    ]


def _layer(method):
    return lambda net, *inputs: getattr(net, method)(*inputs)


def _halved(image):
    return (*image[:2], image[2] // 2, image[3] // 2)
