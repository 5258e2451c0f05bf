"""The two cases in TIM-VX's tests of MaxUnpool2d. Its (width, height, channels) is (1, C, H, W) here."""

import numpy as np

import hipgraph as hg


def image(rows, dtype):
    return np.array([[rows]], dtype)


def unpool(engine, values, positions, side, quantization=None):
    g = hg.Graph()
    x, index = g.tensor_like(values, name="x", quantization=quantization), g.tensor_like(positions, name="index")
    y = g.max_unpool(x, index, window=2, stride=2, index_mode="window", output_dim=(side, side))
    y.set_output(True).set_name("y")
    if quantization:
        y.set_quantization(quantization, "uint8")
    return g.build(engine=engine)(x=values, index=positions)["y"]


def test_float32_into_a_cropped_plane(engine):
    result = unpool(engine, image([[5, 6], [8, 9]], np.float32), image([[3, 2], [1, 0]], np.uint8), 3)
    np.testing.assert_array_equal(result, image([[0, 0, 0], [0, 5, 6], [0, 8, 9]], np.float32), strict=True)


def test_quantized_uint8(engine):
    values, positions = image([[5, 6], [11, 12]], np.uint8), image([[3, 2], [3, 2]], np.uint8)
    expected = image([[0, 0, 0, 0], [0, 5, 6, 0], [0, 0, 0, 0], [0, 11, 12, 0]], np.uint8)
    np.testing.assert_array_equal(unpool(engine, values, positions, 4, hg.Quantization(1, 0)), expected, strict=True)
