"""Whole networks, exported from PyTorch. HIPGRAPH_LARGE_TESTS=1 adds the pretrained ones, about 1 GB to download."""

import io
import os
import warnings
from functools import cache

import numpy as np
import pytest
from needs import need_module
from onnx_import.small_models import checked, normal, onnx, ops_of
from resnet import resnet

import hipgraph as hg
from hipgraph import compiler
from hipgraph.plugin import GraphView

torch = need_module("torch")

TEXT = {"input_ids": np.arange(14).reshape(2, 7) * 3, "attention_mask": np.array([[1] * 7, [1] * 4 + [0] * 3])}
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 32}
IMAGE = {"pixel_values": normal(2, 3, 32, 32)}
SMALL = {
    "ResNet": (IMAGE, {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}),
    "MobileNetV2": (IMAGE, {"depth_multiplier": 0.25, "initializer_range": 0.3}),
    "ViT": (IMAGE, {**LAYERS, "intermediate_size": 64, "image_size": 32, "patch_size": 8}),
    "Bert": (TEXT, {**LAYERS, "intermediate_size": 64, "vocab_size": 50}),
    "GPT2": (TEXT, {**LAYERS, "vocab_size": 50, "use_cache": False}),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, network, names):
        super().__init__()
        self.network, self.names = network, names

    def forward(self, *inputs):
        return self.network(**dict(zip(self.names, inputs, strict=True)))[0]


def exported(network, inputs, opset=14):
    """Opset 14 has no op for layer norm, GELU or attention, so each is spelt out."""
    file, open_axes = io.BytesIO(), {name: {0: "batch"} for name in inputs}
    module, examples = FirstOutput(network, list(inputs)).eval(), tuple(map(torch.from_numpy, inputs.values()))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        settings = {"input_names": list(inputs), "dynamic_axes": open_axes, "opset_version": opset}
        torch.onnx.export(module, examples, file, dynamo=False, **settings)
    return file.getvalue()


@cache
def small(family):
    transformers, (inputs, settings) = need_module("transformers"), SMALL[family]
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**settings)
    return exported(getattr(transformers, f"{family}Model")(config), inputs)


def check_fused(graph, layers):
    ops = ops_of(graph)
    assert ops.count("SdpaFwd") == sum("GELU" in op for op in ops) == layers
    assert ops.count("LayerNorm") == (2 * layers + 1 if layers else 0)


@pytest.mark.parametrize("family", SMALL)
def test_small(engine, family):
    inputs, settings = SMALL[family]
    check_fused(checked(small(family), inputs, engine)[0], settings.get("num_hidden_layers", 0))


def kernels(graph, target):
    dialect = need_module("hipgraph_opencl.dialect")
    stages = compiler.fused_stages(GraphView.of(graph), target)
    return [compiler.c_kernel(stage, target, dialect.GPU if target.is_gpu else dialect.CPU).source for stage in stages]


@pytest.mark.parametrize("target", [compiler.Target(False, 2, 64), compiler.Target(True, 132)], ids=["cpu", "gpu"])
def test_resnet_has_the_kernels_of_the_graph_api(target):
    """Bottleneck blocks with their batch norms, as timm names them."""
    weights, nodes = {"fc.weight": normal(10, 32), "fc.bias": normal(10)}, []

    def node(op, *inputs, **attributes):
        nodes.append(onnx.helper.make_node(op, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def conv_norm(x, conv, norm, shape, stride=1):
        keys = [f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var")]
        weights.update({f"{conv}.weight": normal(*shape)} | {k: abs(normal(shape[0])) + n for n, k in enumerate(keys)})
        y = node("Conv", x, f"{conv}.weight", pads=[shape[-1] // 2] * 4, strides=[stride] * 2)
        return node("BatchNormalization", y, *keys)

    x = node("Relu", conv_norm("image", "conv1", "bn1", (16, 3, 7, 7), 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for name, width, stride in (("layer1.0", 16, 1), ("layer2.0", 32, 2), ("layer2.1", 32, 1)):
        y = node("Relu", conv_norm(x, f"{name}.conv1", f"{name}.bn1", (8, width, 1, 1)))
        y = node("Relu", conv_norm(y, f"{name}.conv2", f"{name}.bn2", (8, 8, 3, 3), stride))
        y = conv_norm(y, f"{name}.conv3", f"{name}.bn3", (32, 8, 1, 1))
        if name.endswith("0"):
            x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", (32, width, 1, 1), stride)
        x = node("Relu", node("Add", y, x))
    y = node("Gemm", node("Flatten", node("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1)
    ends = [[onnx.helper.make_tensor_value_info(n, 1, d)] for n, d in (("image", (2, 3, 32, 32)), (y, (2, 10)))]
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()]
    imported = hg.onnx.load(onnx.helper.make_model(onnx.helper.make_graph(nodes, "resnet", *ends, tensors)))
    assert kernels(imported, target) == kernels(resnet(weights, batch=2, size=32), target)


if os.environ.get("HIPGRAPH_LARGE_TESTS"):

    def test_published_minilm(engine):
        path = need_module("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        check_fused(checked(path, TEXT | {"token_type_ids": np.zeros((2, 7), np.int64)}, engine)[0], 6)

    @pytest.mark.parametrize(
        ("name", "layers"),
        [("microsoft/resnet-50", 0), ("google/vit-base-patch16-224", 12), ("openai-community/gpt2", 12)],
    )
    def test_pretrained(engine, name, layers):
        transformers = need_module("transformers")
        if "gpt2" in name:
            network, inputs = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False), TEXT
        else:
            network = transformers.AutoModelForImageClassification.from_pretrained(name)
            inputs = {"pixel_values": normal(1, 3, 224, 224)}
        check_fused(checked(exported(network, inputs), inputs, engine)[0], layers)
