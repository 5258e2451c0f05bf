"""Batch normalization: sums for each channel, then a map."""

from hipgraph import ops
from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Expr, Store, apply
from hipgraph.compiler.lowering.context import Lowering, axes, lowers

DEFAULT_EPSILON = 1e-5  # of the backward nodes, when they recompute their statistics


class _Channels:
    def __init__(self, at: Lowering) -> None:
        self.at, (batch, _, *plane) = at, at.dims("x")
        self.position = axes("a", at.dims("x"))
        self.channel = self.position[1]
        self.place = [ir.ZERO, self.channel] + [ir.ZERO] * len(plane)
        self.sample = ir.var("r0", ir.volume([batch, *plane]))
        image, *pixel = ir.unravel(self.sample, [batch, *plane])
        self.swept = [image, self.channel, *pixel]
        self.count = ir.cast(ir.volume([batch, *plane]), at.type)

    def parameter(self, port: str) -> Expr:
        return self.at.read(port, self.place)

    def moments(self) -> tuple[Expr, Expr]:
        """The mean and the biased variance, in one pass."""
        one, zero = ir.const(1, self.at.type), ir.const(0, self.at.type)
        _, mean, deviations = ir.MOMENTS.over([self.sample], one, self.at.read("x", self.swept), zero)
        return mean, deviations / self.count

    def keep(self, *values: Expr, **outputs: Expr) -> list[Expr]:
        """One stage that stores the node's `outputs`, and `values` at full precision. Returns loads of those."""
        at = self.at
        kept = [
            Store(Buffer.temporary(at.dims("x")[1:2], at.node.compute_data_type), (self.channel,), v) for v in values
        ]
        stores = [at.store(port, self.place, value) for port, value in outputs.items() if port in at.node.outputs]
        at.emit([self.channel], *kept, *stores)
        return [store.buffer.load([self.channel]) for store in kept]

    def emit(self, port: str, value: Expr) -> None:
        self.at.emit(self.position, self.at.store(port, self.position, value, order=self.at.buffer("x").order))


@lowers(ops.BatchnormInference, ops.BatchnormInferenceVarianceExt)
def inference(at: Lowering, op: ops.Op) -> None:
    each = _Channels(at)
    mean, scale, bias = map(each.parameter, ("mean", "scale", "bias"))
    if "variance" in at.node.inputs:
        scale *= apply("rsqrt", each.parameter("variance") + at.read("epsilon", ()))
    else:
        scale *= each.parameter("inv_variance")
    (gain,), x = each.keep(scale), at.read("x", each.position)
    # Moving the mean into the bias saves a load, at the price of an error that a 16-bit x has anyway.
    if at.node.inputs["x"].data_type.itemsize == 2:
        each.emit("y", x * gain + each.keep(bias - mean * gain)[0])
    else:
        each.emit("y", (x - mean) * gain + bias)


@lowers(ops.Batchnorm)
def training(at: Lowering, op: ops.Batchnorm) -> None:
    each = _Channels(at)
    mean, variance = each.moments()
    inv_variance, running = apply("rsqrt", variance + at.read("epsilon", ())), {}
    if "momentum" in at.node.inputs:
        momentum = at.read("momentum", ())
        for name, value in (("mean", mean), ("variance", variance * (each.count / (each.count - 1)))):
            running[f"next_running_{name}"] = (1 - momentum) * each.parameter(f"prev_running_{name}") + momentum * value
    center, gain = each.keep(
        mean, each.parameter("scale") * inv_variance, mean=mean, inv_variance=inv_variance, **running
    )
    each.emit("y", (at.read("x", each.position) - center) * gain + each.parameter("bias"))


@lowers(ops.BatchnormBackward)
def backward(at: Lowering, op: ops.BatchnormBackward) -> None:
    each = _Channels(at)
    if "mean" in at.node.inputs:
        mean, inv_variance = each.parameter("mean"), each.parameter("inv_variance")
    else:
        mean, variance = each.moments()
        mean, inv_variance = each.keep(mean, apply("rsqrt", variance + DEFAULT_EPSILON))
    dy = at.read("dy", each.swept)
    (dbias,) = ir.SUM.over([each.sample], dy)
    dscale = ir.SUM.over([each.sample], dy * (at.read("x", each.swept) - mean))[0] * inv_variance
    gain, offset, slope = each.keep(
        each.parameter("scale") * inv_variance,
        dbias / each.count,
        dscale * inv_variance / each.count,
        dscale=dscale,
        dbias=dbias,
    )
    each.emit("dx", gain * (at.read("dy", each.position) - offset - (at.read("x", each.position) - mean) * slope))
