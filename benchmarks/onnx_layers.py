"""The workloads as ONNX models."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

import hipgraph as hg
from benchmarks.layers import NotWrittenError, padding
from benchmarks.row import Index


@dataclass
class _Value:
    net: "OnnxLayers"
    name: str

    def __add__(self, other):
        return self.net.node("Add", self, other)

    def __mul__(self, other):
        return self.net.node("Mul", self, other)

    def __matmul__(self, other):
        return self.net.node("MatMul", self, other)


class OnnxLayers:
    """The inference methods of `layers.GraphLayers`, which take the weights that it drew in the same order."""

    def __init__(self, weights, data_type: str) -> None:
        self.graph = onnx.GraphProto(name="row")
        self._weights, self._data_type = iter(weights), np.dtype(data_type)

    def __getattr__(self, layer):
        raise NotWrittenError(f"{layer} is not written in ONNX")

    def conv(self, x, channels, size, stride=1, groups=1, bias=True):
        return self._conv(x, self._take(2 if bias else 1), size, stride, groups)

    def linear(self, x, features):
        weight, bias = self._take(2)
        return x @ weight.T + bias

    def batch_norm(self, x, gain=1.0):
        mean, variance, scale, bias = self._take(4)
        return self.node("BatchNormalization", x, scale, bias, mean, variance)

    def layer_norm(self, x):
        return self.node("LayerNormalization", x, *self._take(2))

    def layer_scale(self, x, gain):
        return x * self._take(1)[0]

    def embedding(self, tokens, rows, width):
        return self.node("Gather", *self._take(1), tokens)

    def add_positions(self, x):
        return x + self._take(1)[0]

    def prepend_token(self, x):
        dim = self.node("Concat", self.node("Shape", x, end=1), np.array([1, 1]), axis=0)
        return self.node("Concat", self.node("Expand", *self._take(1), dim), x, axis=1)

    def first_token(self, x):
        return self.node("Gather", x, np.array(0), axis=1)

    def split(self, x, parts):
        return self.node("Split", x, results=parts, axis=-1, num_outputs=parts)

    def reshape(self, x, dim):
        return self.node("Reshape", x, np.array(dim))

    def permute(self, x, order):
        return self.node("Transpose", x, perm=order)

    def attention(self, q, k, v, causal):
        return self.node("Attention", q, k, v, is_causal=int(causal))

    def swish(self, x):
        return x * self.sigmoid(x)

    def sigmoid(self, x):
        return self.node("Sigmoid", x)

    def tanh(self, x):
        return self.node("Tanh", x)

    def relu(self, x):
        return self.node("Relu", x)

    def relu6(self, x):
        real = np.float32 if self._data_type.kind == "u" else self._data_type
        return self.node("Clip", x, *np.array([0, 6], real))

    def gelu(self, x):
        return self.node("Gelu", x)

    def softmax(self, x):
        return self.node("Softmax", x)

    def mean(self, x):
        return self.reshape(self.node("GlobalAveragePool", x), (0, -1))

    def max_pool(self, x):
        return self.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def pool(self, x, index_mode="flat"):
        """ONNX's index counts through the whole tensor."""
        return self.node("MaxPool", x, results=2, kernel_shape=[2, 2], strides=[2, 2])

    def unpool(self, x, index, index_mode="flat"):
        """ONNX has it only for floats. Both runtimes drop a cast that changes nothing."""
        y = self.node("MaxUnpool", self._cast(x, np.float32), index, kernel_shape=[2, 2], strides=[2, 2])
        return self._cast(y, self._data_type)

    def sum(self, x, axis):
        return self.node("ReduceSum", x, np.array([axis]))

    def gather(self, x, index):
        return self.node("Gather", x, index)

    def transpose(self, x):
        return self.node("Transpose", x)

    def store(self, x, quantization):
        return self.node("QuantizeLinear", x, *_parameters(quantization, np.uint8))

    def load(self, x, quantization):
        return self.node("DequantizeLinear", x, *_parameters(quantization, np.uint8))

    def quantized_conv(self, x, filters, bias, stride, groups):
        return self._conv(x, map(self._real, (filters, bias)), filters.values.shape[-1], stride, groups)

    def quantized_linear(self, x, weight, bias):
        return self.node("Gemm", x, self._real(weight), self._real(bias), transB=1)

    def input(self, name, array):
        self.graph.input.append(_describe(name, array))
        return _Value(self, name)

    def output(self, name, array, value):
        self.graph.node.append(helper.make_node("Identity", [value.name], [name]))
        self.graph.output.append(_describe(name, array))

    def node(self, kind, *operands, results=1, **attributes):
        names = [f"{kind}_{len(self.graph.node)}_{number}" for number in range(results)]
        self.graph.node.append(helper.make_node(kind, list(map(self._name, operands)), names, **attributes))
        values = tuple(_Value(self, name) for name in names)
        return values if results > 1 else values[0]

    def _name(self, operand):
        if isinstance(operand, _Value):
            return operand.name
        name = f"constant_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(operand), name))
        return name

    def _take(self, count):
        return [next(self._weights).astype(self._data_type) for _ in range(count)]

    def _conv(self, x, weights, size, stride, groups):
        return self.node("Conv", x, *weights, strides=[stride] * 2, pads=[padding(size)] * 4, group=groups)

    def _cast(self, x, data_type):
        return self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(data_type)))

    def _real(self, weight):
        values = weight.values
        return self.node("DequantizeLinear", values, *_parameters(weight.quantization, values.dtype), axis=0)


def model(case, inputs: dict[str, np.ndarray], outputs: dict[str, np.ndarray], channels_last: bool) -> bytes:
    """The case's work between these arrays. Images that are NHWC get transposes, which a runtime may cancel."""
    net = OnnxLayers(case.weights, case.row.data_type)

    def turned(value, array, order):
        return net.node("Transpose", value, perm=order) if channels_last and array.ndim == 4 else value

    results = case.row.results(net, *(turned(net.input(name, x), x, [0, 3, 1, 2]) for name, x in inputs.items()))
    for (name, y), result in zip(outputs.items(), results, strict=True):
        net.output(name, y, turned(result, y, [0, 2, 3, 1]))
    # A runtime's fusions may lag behind the latest opsets.
    needs_later = case.row.data_type == "bfloat16" or any(node.op_type == "Attention" for node in net.graph.node)
    opset = helper.make_opsetid("", 23 if needs_later else 21)
    return helper.make_model_gen_version(net.graph, opset_imports=[opset]).SerializeToString()


def imported(case):
    """The case as hipgraph imports it from ONNX, and the case's own arrays in the form that this graph takes."""
    if case.row.is_training or case.row.saved or any(isinstance(dim, Index) for dim in case.row.inputs):
        raise NotWrittenError("ONNX has no backward pass, and no index into a window")
    channels_last = case.row.channels_last
    arrays = {name: x.permute(0, 2, 3, 1) if channels_last and x.ndim == 4 else x for name, x in case.arrays.items()}
    inputs, outputs = (
        {t.name: np.broadcast_to(np.zeros((), t.data_type.numpy), arrays[t.name].shape) for t in side}
        for side in (case.graph.inputs, sorted(case.graph.outputs, key=lambda t: t.name))
    )
    return hg.onnx.load(model(case, inputs, outputs, channels_last)), arrays


def _describe(name, array):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def _parameters(quantization, data_type):
    return np.float32(quantization.scale).squeeze(), np.array(quantization.zero_point, data_type).squeeze()
