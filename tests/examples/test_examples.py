"""Pretrained ResNets, built by the example, against the one in `transformers`.

HIPGRAPH_RESNET_WEIGHTS names a local safetensors file of a timm ResNet to use in place of the download.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from needs import need, need_module
from resnet import resnet
from safetensors.numpy import load_file

EXAMPLES = Path(__file__).parents[2] / "examples"
# From timm's names to those of transformers, applied in order.
RENAMES = [
    (r"^fc", "classifier.1"),
    (r"^(conv|bn)1", r"resnet.embedder.embedder.\1"),
    (r"^layer(\d)", lambda match: f"resnet.encoder.stages.{int(match[1]) - 1}.layers"),
    (r"(conv|bn)(\d)", lambda match: f"layer.{int(match[2]) - 1}.{match[1]}"),
    (r"downsample\.0", "shortcut.conv"),
    (r"downsample\.1", "shortcut.bn"),
    (r"\.conv\.", ".convolution."),
    (r"\.bn\.", ".normalization."),
]


@pytest.fixture(scope="module")
def weights_file():
    need_module("torch")  # before a download that would be in vain
    need_module("transformers")
    if path := os.environ.get("HIPGRAPH_RESNET_WEIGHTS"):
        return path
    try:
        return need_module("huggingface_hub").hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    except OSError as error:
        need(False, f"the model hub is out of reach, and HIPGRAPH_RESNET_WEIGHTS is not set: {error}")


@pytest.fixture(scope="module")
def weights(weights_file):
    return load_file(weights_file)


@pytest.fixture(scope="module")
def oracle(weights):
    """PyTorch's logits for an array of images."""
    torch, transformers = need_module("torch"), need_module("transformers")
    is_bottleneck = "layer1.0.conv3.weight" in weights
    config = transformers.ResNetConfig(
        hidden_sizes=[width * (4 if is_bottleneck else 1) for width in (64, 128, 256, 512)],
        depths=[len({key.split(".")[1] for key in weights if key.startswith(f"layer{n}.")}) for n in (1, 2, 3, 4)],
        layer_type="bottleneck" if is_bottleneck else "basic",
        num_labels=1000,
    )
    state = {}
    for key, array in weights.items():
        for pattern, replacement in RENAMES:
            key = re.sub(pattern, replacement, key)
        state[key] = torch.tensor(array)
    model = transformers.ResNetForImageClassification(config).eval().requires_grad_(False)
    model.load_state_dict(state)
    return lambda images: model(torch.tensor(images, dtype=torch.float32)).logits.numpy()


def blocky_images(batch):
    """Coloured squares with some grain, which stir the features more like a photograph than plain noise does."""
    rng = np.random.default_rng(0)
    squares = rng.standard_normal((batch, 3, 7, 7), np.float32).repeat(32, 2).repeat(32, 3)
    return squares + 0.2 * rng.standard_normal(squares.shape, np.float32)


def assert_same_logits(logits, expected, tolerance):
    """The error is measured against the logits' spread, since their common offset says nothing."""
    assert np.abs(logits - expected).max() <= tolerance * np.ptp(expected)
    assert logits.argmax(1).tolist() == expected.argmax(1).tolist()


def test_float32_logits_match_pytorch(engine, weights, oracle):
    images = blocky_images(1)
    assert_same_logits(resnet(weights).build(engine)(image=images)["logits"], oracle(images), 1e-4)


def test_float16_channels_last_logits_match_pytorch(engine, weights, oracle):
    images = blocky_images(2).transpose(0, 2, 3, 1).astype(np.float16, order="C").transpose(0, 3, 1, 2)
    logits = resnet(weights, batch=2, data_type="float16", channels_last=True).build(engine)(image=images)["logits"]
    assert logits.dtype == np.float16
    assert_same_logits(logits, oracle(images), 1e-2)


def run_example(name, *arguments):
    return subprocess.run([sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True)


def test_classify_names_the_class_that_pytorch_finds(weights_file, oracle, tmp_path, monkeypatch, capsys):
    need_module("PIL")
    need_module("huggingface_hub")
    import classify

    pixels = (128 + 50 * blocky_images(1)[0, :, :200].transpose(1, 2, 0)).clip(0, 255).astype(np.uint8)
    classify.Image.fromarray(pixels).save(path := tmp_path / "image.png")
    monkeypatch.setattr(classify, "class_names", lambda: {str(number): f"name-{number}" for number in range(1000)})
    monkeypatch.setattr(sys, "argv", ["classify.py", str(path), "--engine=numpy", f"--weights={weights_file}"])
    classify.main()
    best = np.argsort(-oracle(classify.read_image(path))[0])[:5]
    assert re.findall(r"name-(\d+)", capsys.readouterr().out) == [str(number) for number in best]


def test_classify_refuses_a_file_that_is_no_image():
    need_module("PIL")
    need_module("huggingface_hub")
    done = run_example("classify.py", __file__)
    assert done.returncode == 1
    assert done.stderr.startswith("error: cannot identify image file")


def test_quickstart_prints_its_result_and_its_plan():
    done = run_example("quickstart.py")
    assert done.returncode == 0, done.stderr
    assert "out is float32 (1, 8, 6, 6)" in done.stdout
    assert "runs 6 nodes" in done.stdout
