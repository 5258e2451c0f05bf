"""Builds a small graph, runs it on the best engine that is installed, and shows how it ran."""

import numpy as np

import hipgraph as hg

rng = np.random.default_rng(0)
image = rng.standard_normal((1, 3, 6, 6), np.float32)
weight = rng.standard_normal((8, 3, 3, 3), np.float32)
bias = rng.standard_normal(8, np.float32)

g = hg.Graph(name="block")
x = g.tensor_like(image, name="x")
y = g.relu(g.conv_fprop(x, g.constant(weight), bias=g.constant(bias), padding=1))
y, index = g.resample(y, mode="maxpool", window=2, stride=2, generate_index=True)
g.max_unpool(y, index, window=2, stride=2).set_output(True).set_name("out")

plan = g.build()
out = plan(x=image)["out"]

print(f"out is {out.dtype} {out.shape}. Its first channel keeps the maximum of each 2x2 window:")
print(out[0, 0].round(2))
print(plan.explain())
