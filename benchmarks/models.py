"""Whole networks for inference. `net` is either kind of layers, so hipgraph and its peers run one definition."""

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


def resnet50(net, x):
    return _resnet(net, x, (3, 4, 6, 3), expansion=4)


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
