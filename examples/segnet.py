"""Segments a noisy picture with a small SegNet, in float32 and in uint8, and saves both results. It needs Pillow.

The encoder's pools remember where each maximum was, and the decoder's unpools put values back there. The filters are
fitted by least squares to one synthetic scene, which also calibrates the uint8 scales, and are tried on another.
"""

import argparse
import sys
from pathlib import Path
from typing import cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageDraw

import hipgraph as hg

SIZE = 128
COLOURS = np.array([[110, 160, 220], [70, 140, 70], [200, 80, 70], [220, 200, 90]], np.uint8)  # sky, grass, box, ball
NOISE = 60  # so much that the nearest colour is wrong at a fifth of the pixels
# What comes before each convolution, and its window. The decoder's are wide, to fill the holes that unpooling leaves.
STAGES = [(None, 3), ("pool", 3), ("pool", 3), ("unpool", 5), ("unpool", 7)]

Layer = tuple[np.ndarray, np.ndarray]  # weight and bias


def scene(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A uint8 image [1, 3, SIZE, SIZE], and the class of each pixel."""
    rng, (y, x) = np.random.default_rng(seed), np.indices((SIZE, SIZE)) / SIZE
    classes = (y > 0.5 + 0.1 * np.sin(7 * x + seed)).astype(int)
    for number in range(8):
        dy, dx, radius = y - rng.uniform(0.1, 0.9), x - rng.uniform(0.1, 0.9), rng.uniform(0.06, 0.14)
        distance = np.hypot(dy, dx) if number % 2 else np.maximum(abs(dy), abs(dx))
        classes[distance < radius] = 2 + number % 2
    pixels = rng.normal(COLOURS[classes], NOISE).clip(0, 255).astype(np.uint8)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None]), classes


def parameters(g: hg.Graph, x: hg.Tensor, weight: np.ndarray, bias: np.ndarray) -> tuple[hg.Tensor, hg.Tensor]:
    """A layer's constants. For a quantized x, the weight is int8 with a scale for each filter, and the bias int32."""
    if x.quantization is None:
        return g.constant(weight), g.constant(bias)
    scale = np.abs(weight).max((1, 2, 3)) / 127
    bias_scale = scale * x.quantization.scale[0]  # that of the sum which it joins
    stored = np.rint(weight / scale[:, None, None, None]).astype(np.int8)
    return (
        g.constant(stored, quantization=hg.Quantization(scale, axis=0)),
        g.constant(np.rint(bias / bias_scale).astype(np.int32), quantization=hg.Quantization(bias_scale, axis=0)),
    )


def segnet(layers: list[Layer], quantizations: list[hg.Quantization] | None = None) -> tuple[hg.Graph, list[hg.Tensor]]:
    """The network as far as `layers` go, and the result of each. If some are missing, the last is the next's input."""
    g = hg.Graph("segnet")
    x = g.tensor((1, 3, SIZE, SIZE), data_type="uint8", name="image", quantization=hg.Quantization(1 / 255))
    x = x if quantizations else g.dequantize(x)
    indices: list[hg.Tensor] = []
    results: list[hg.Tensor] = []
    for number, (resampling, window) in enumerate(STAGES):
        quantization = x.quantization
        if resampling == "pool":
            x, index = g.resample(x, "maxpool", 2, generate_index=True, index_mode="window")
            indices.append(cast(hg.Tensor, index))
        elif resampling == "unpool":
            x = g.max_unpool(x, indices.pop(), 2)
        if resampling and quantization:  # both only move values, so the scale stays
            x.set_quantization(quantization, "uint8")
        if number == len(layers):
            return g, [*results, x]

        weight, bias = parameters(g, x, *layers[number])
        x = g.conv_fprop(x, weight, padding=window // 2, bias=bias)
        if number < len(STAGES) - 1:
            x = g.relu(x)
        results.append(x.set_quantization(quantizations[number], "uint8") if quantizations else x)
    g.argmax(x, axis=1).set_output().set_name("classes")
    return g, results


def activations(layers: list[Layer], image: np.ndarray) -> list[np.ndarray]:
    g, results = segnet(layers)
    for tensor in results:
        tensor.set_output()
    values = g.build("numpy")(image=image)  # these run once, so compiling would not pay
    return [values[tensor] for tensor in results]


def fit(image: np.ndarray, classes: np.ndarray) -> list[Layer]:
    """Fits each layer in turn, so that its channels say how much of a pixel belongs to each class."""
    layers: list[Layer] = []
    masks = np.eye(len(COLOURS))[classes]
    for _, window in STAGES:
        x = activations(layers, image)[-1][0]
        side, margin = x.shape[-1], (window // 2,) * 2
        patches = sliding_window_view(np.pad(x, ((0, 0), margin, margin)), (window, window), (1, 2))
        rows = np.c_[patches.transpose(1, 2, 0, 3, 4).reshape(side * side, -1), np.ones(side * side)]
        shares = masks.reshape(side, SIZE // side, side, SIZE // side, -1).mean((1, 3)).reshape(side * side, -1)
        solution = np.linalg.solve(rows.T @ rows, rows.T @ shares).T.astype(np.float32)
        layers.append((solution[:, :-1].reshape(-1, len(x), window, window), solution[:, -1]))
    return layers


def calibrated(values: np.ndarray) -> hg.Quantization:
    """Spreads uint8 over the range of `values`, with 0 on a step."""
    low, high = min(values.min(), 0), max(values.max(), 0)
    return hg.Quantization((high - low) / 255, round(-255 * low / (high - low)))


def save(panels: dict[str, np.ndarray], path: Path) -> None:
    side, gap = 3 * SIZE, 16
    picture = Image.new("RGB", (len(panels) * (side + gap) + gap, side + 3 * gap), "white")
    for number, (title, pixels) in enumerate(panels.items()):
        left = gap + number * (side + gap)
        picture.paste(Image.fromarray(pixels).resize((side, side), Image.Resampling.NEAREST), (left, 2 * gap))
        ImageDraw.Draw(picture).text((left, gap), title, "black")
    picture.save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", help="default: the best one installed")
    parser.add_argument("--output", type=Path, default=Path("segnet.png"), help="default: %(default)s")
    args = parser.parse_args()

    sample, sample_classes = scene(seed=1)
    layers = fit(sample, sample_classes)
    quantizations = [calibrated(values) for values in activations(layers, sample)]

    image, truth = scene(seed=2)
    panels, found = {"input": image[0].transpose(1, 2, 0)}, []
    try:
        for precision, (g, _) in {"float32": segnet(layers), "uint8": segnet(layers, quantizations)}.items():
            plan = g.build(args.engine)
            found.append(classes := plan(image=image)["classes"][0, 0])
            title = f"{precision} on {' and '.join(plan.engines)}: {np.mean(classes == truth):.1%} of pixels right"
            panels[title] = COLOURS[classes]
            print(title)
        print(f"the two agree on {np.mean(found[0] == found[1]):.1%} of pixels")
        save(panels, args.output)
    except (OSError, ValueError, hg.HipgraphError) as error:
        sys.exit(f"error: {error}")
    print(f"saved {args.output}")


if __name__ == "__main__":
    main()
