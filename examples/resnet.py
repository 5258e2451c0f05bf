"""ResNet through the Graph API, from weights that have timm's names. The names give the depth and block type."""

from collections.abc import Mapping

import numpy as np

import hipgraph as hg


def resnet(
    weights: Mapping[str, np.ndarray],
    batch: int = 1,
    size: int = 224,
    data_type: str = "float32",
    channels_last: bool = False,
) -> hg.Graph:
    """The graph from `image`, [batch, 3, size, size], to `logits`, [batch, classes]."""
    g = hg.Graph(name="resnet")
    dtype = hg.DataType.parse(data_type).numpy

    def conv_norm(x: hg.Tensor, conv: str, norm: str, stride: int = 1) -> hg.Tensor:
        filters = g.constant(weights[f"{conv}.weight"].astype(dtype), name=f"{conv}.weight")
        y = g.conv_fprop(x, filters, padding=filters.dim[-1] // 2, stride=stride, name=conv)
        # These stay in float32: a small variance does not survive half precision.
        keys = (f"{norm}.{part}" for part in ("running_mean", "running_var", "weight", "bias"))
        return g.batchnorm_inference_variance_ext(y, *(g.constant(weights[k], name=k) for k in keys), name=norm)

    def block(x: hg.Tensor, name: str, stride: int) -> hg.Tensor:
        strides = (1, stride, 1) if f"{name}.conv3.weight" in weights else (stride, 1)
        y = conv_norm(x, f"{name}.conv1", f"{name}.bn1", strides[0])
        for number, step in enumerate(strides[1:], start=2):
            y = conv_norm(g.relu(y), f"{name}.conv{number}", f"{name}.bn{number}", step)
        if f"{name}.downsample.0.weight" in weights:
            x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return g.relu(y + x)

    stride = (3 * size * size, 1, 3 * size, 3) if channels_last else None
    x = g.tensor((batch, 3, size, size), stride, data_type, name="image")
    x = g.max_pool(g.relu(conv_norm(x, "conv1", "bn1", stride=2)), window=3, stride=2, padding=1)
    for stage in (1, 2, 3, 4):
        depth = sum(key.startswith(f"layer{stage}.") and key.endswith(".conv1.weight") for key in weights)
        for number in range(depth):
            x = block(x, f"layer{stage}.{number}", stride=2 if stage > 1 and number == 0 else 1)
    features = g.reshape(g.reduction(x, "avg", axes=(2, 3)), (batch, -1))
    logits = features @ g.constant(weights["fc.weight"].T.astype(dtype), name="fc.weight")
    g.bias(logits, g.constant(weights["fc.bias"].astype(dtype), name="fc.bias")).set_output(True).set_name("logits")
    return g
