"""Whole networks. `net` is any kind of layers, so hipgraph and its peers run one definition."""

# The gain of a residual branch's last norm. At 1 the variance would double in every block, and overflow half.
_BRANCH_GAIN = 0.3


def _conv_norm(net, x, channels, size, stride=1, groups=1, gain=1.0):
    return net.batch_norm(net.conv(x, channels, size, stride, groups, bias=False), gain)


def _resnet(net, x, depths, expansion):
    x = net.max_pool(net.relu(_conv_norm(net, x, 64, 7, 2)))
    for stage, depth in enumerate(depths):
        width = 64 * 2**stage
        for number in range(depth):
            stride = 2 if stage and not number else 1
            if expansion == 1:
                y = net.relu(_conv_norm(net, x, width, 3, stride))
                y = _conv_norm(net, y, width, 3, gain=_BRANCH_GAIN)
            else:
                y = net.relu(_conv_norm(net, x, width, 1))
                y = net.relu(_conv_norm(net, y, width, 3, stride))
                y = _conv_norm(net, y, width * expansion, 1, gain=_BRANCH_GAIN)
            if not number and (stage or expansion > 1):
                x = _conv_norm(net, x, width * expansion, 1, stride)
            x = net.relu(y + x)
    return net.linear(net.mean(x), 1000)


def resnet18(net, x):
    return _resnet(net, x, (2, 2, 2, 2), expansion=1)


def resnet50(net, x, depths=(3, 4, 6, 3)):
    return _resnet(net, x, depths, expansion=4)


# Expansion, channels, blocks, and the first block's stride.
_MOBILENET = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))


def mobilenetv2(net, x):
    x, width = net.relu6(_conv_norm(net, x, 32, 3, 2)), 32
    for expansion, channels, depth, stride in _MOBILENET:
        for number in range(depth):
            hidden = width * expansion
            y = x if expansion == 1 else net.relu6(_conv_norm(net, x, hidden, 1))
            y = net.relu6(_conv_norm(net, y, hidden, 3, 1 if number else stride, groups=hidden))
            y = _conv_norm(net, y, channels, 1, gain=_BRANCH_GAIN if number else 0.7)
            x, width = x + y if number else y, channels
    return net.linear(net.mean(net.relu6(_conv_norm(net, x, 1280, 1))), 1000)


def small_segnet(net, x):
    return segnet(net, x, depth=3, channels=32, size=3)


def segnet(net, x, depth=4, channels=64, size=7):
    indices = []
    for _ in range(depth):
        x, index = net.pool(net.relu(net.batch_norm(net.conv(x, channels, size))))
        indices.append(index)
    for index in reversed(indices):
        x = net.relu(net.batch_norm(net.conv(net.unpool(x, index), channels, size)))
    return net.conv(x, 12, 1)


# Expansion, filter size, channels, blocks, and the first block's stride.
_EFFICIENTNET = (
    (1, 3, 16, 1, 1),
    (6, 3, 24, 2, 2),
    (6, 5, 40, 2, 2),
    (6, 3, 80, 3, 2),
    (6, 5, 112, 3, 1),
    (6, 5, 192, 4, 2),
    (6, 3, 320, 1, 1),
)


def efficientnet_b0(net, x, stages=7):
    x, width = net.swish(_conv_norm(net, x, 32, 3, 2)), 32
    for expansion, size, channels, depth, stride in _EFFICIENTNET[:stages]:
        for number in range(depth):
            hidden = width * expansion
            y = x if expansion == 1 else net.swish(_conv_norm(net, x, hidden, 1))
            y = net.swish(_conv_norm(net, y, hidden, size, 1 if number else stride, groups=hidden))
            squeezed = net.swish(net.conv(net.reshape(net.mean(y), (0, 0, 1, 1)), width // 4, 1))
            y = y * net.sigmoid(net.conv(squeezed, hidden, 1))
            y = _conv_norm(net, y, channels, 1, gain=_BRANCH_GAIN if number else 1.7)  # makes up for the gate
            x, width = x + y if number else y, channels
    return net.linear(net.mean(net.swish(_conv_norm(net, x, 1280, 1))), 1000)


def _mlp(net, x, width):
    return net.linear(net.gelu(net.linear(x, 4 * width)), width)


def _on_pixels(net, x, layers):
    """Applies layers that work on the last axis to the channels."""
    return net.permute(layers(net.permute(x, (0, 2, 3, 1))), (0, 3, 1, 2))


def _convnext_block(net, x, width):
    y = net.conv(x, width, 7, groups=width)
    return x + _on_pixels(net, y, lambda y: net.layer_scale(_mlp(net, net.layer_norm(y), width), _BRANCH_GAIN))


def convnext_tiny(net, x, depths=(3, 3, 9, 3)):
    x = _on_pixels(net, net.conv(x, 96, 4, 4), net.layer_norm)
    for stage, depth in enumerate(depths):
        width = 96 * 2**stage
        if stage:
            x = net.conv(_on_pixels(net, x, net.layer_norm), width, 2, 2)
        for _ in range(depth):
            x = _convnext_block(net, x, width)
    return net.linear(net.layer_norm(net.mean(x)), 1000)


def _attend(net, qkv, width):
    heads = [net.permute(net.reshape(x, (0, 0, -1, 64)), (0, 2, 1, 3)) for x in qkv]
    return net.linear(net.reshape(net.permute(net.attention(*heads, causal=False), (0, 2, 1, 3)), (0, 0, -1)), width)


def vit_b16(net, x, depth=12, width=768):
    """With one product for q, k and v, as in torchvision and timm."""
    x = net.permute(net.reshape(net.conv(x, width, 16, 16), (0, 0, -1)), (0, 2, 1))
    x = net.add_positions(net.prepend_token(x))
    for _ in range(depth):
        x = x + _attend(net, net.split(net.linear(net.layer_norm(x), 3 * width), 3), width)
        x = x + _mlp(net, net.layer_norm(x), width)
    return net.linear(net.first_token(net.layer_norm(x)), 1000)


VOCABULARY = 30522


def bert_base(net, tokens, depth=12, width=768):
    """With three products for q, k and v, as in transformers, and no padding. Gives the states and the pooled one."""
    x = net.layer_norm(net.add_positions(net.embedding(tokens, VOCABULARY, width)))
    for _ in range(depth):
        x = net.layer_norm(x + _attend(net, [net.linear(x, width) for _ in range(3)], width))
        x = net.layer_norm(x + _mlp(net, x, width))
    return x, net.tanh(net.linear(net.first_token(x), width))
