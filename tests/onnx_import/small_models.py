"""Models written in ONNX's text form, and ONNX Runtime as their oracle."""

import numpy as np
from needs import need_module

import hipgraph as hg

onnx, ort = need_module("onnx"), need_module("onnxruntime")


def model_of(text, opset=17, functions="", **weights):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "acme": 1]> model '
    model = need_module("onnx.parser").parse_model(header + text + functions)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    return model


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def runtime_results(model, inputs):
    """With no rewriting, which would change the arithmetic of quantized models."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, options).run(None, inputs)


def checked(model, inputs, engine="numpy", tolerance=1e-5):
    """The model's graph and plan, once they have matched ONNX Runtime to within `tolerance` of each largest value."""
    graph = hg.onnx.load(model, {name: array.shape for name, array in inputs.items()})
    plan = graph.build(engine=engine)
    results = plan({tensor.name: inputs[tensor.name] for tensor in plan.inputs})
    for tensor, expected in zip(plan.outputs, runtime_results(model, inputs), strict=True):
        size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(results[tensor], np.atleast_1d(expected), 0, tolerance * size, strict=True)
    return graph, plan


def ops_of(graph):
    return [node.op.describe() for node in graph.nodes]
