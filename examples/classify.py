"""Classifies an image with a pretrained ResNet. It needs Pillow and huggingface_hub, and no PyTorch."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from resnet import resnet
from safetensors import SafetensorError
from safetensors.numpy import load_file

import hipgraph as hg

# What timm's a1_in1k weights are evaluated with.
SIZE, CROP = 224, 0.95
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def read_image(path: Path) -> np.ndarray:
    """The centre of the picture, normalized, as [1, 3, SIZE, SIZE] stored channels-last."""
    with Image.open(path) as file:
        picture = ImageOps.exif_transpose(file).convert("RGB")
    side = min(picture.size) * CROP
    left, top = (picture.width - side) / 2, (picture.height - side) / 2
    picture = picture.resize((SIZE, SIZE), Image.Resampling.BICUBIC, (left, top, left + side, top + side))
    return ((np.asarray(picture, np.float32) / 255 - MEAN) / DEVIATION)[None].transpose(0, 3, 1, 2)


def class_names() -> dict[str, str]:
    """ImageNet's names by class number, or none when offline. timm's repositories do not carry them."""
    try:
        return json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_text("utf-8"))["id2label"]
    except OSError:
        return {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("--engine", help="default: the best one installed")
    parser.add_argument("--model", default="timm/resnet50.a1_in1k", help="a plain timm ResNet on the model hub")
    parser.add_argument("--weights", type=Path, help="a local safetensors file to use in place of the download")
    args = parser.parse_args()
    try:
        image = read_image(args.image)
        weights = load_file(args.weights or hf_hub_download(args.model, "model.safetensors"))
        plan = resnet(weights, size=SIZE, channels_last=True).build(args.engine)
    except KeyError as error:
        sys.exit(f"error: the weights lack {error}, so they are not those of a plain timm ResNet")
    except (OSError, ValueError, SafetensorError, hg.HipgraphError) as error:
        sys.exit(f"error: {error}")

    logits = plan(image=image)["logits"][0]
    odds = np.exp(logits - logits.max())
    names = class_names() if len(logits) == 1000 else {}
    print(f"ran on {' and '.join(plan.engines)}, device {plan.device}")
    for number in np.argsort(-logits)[:5]:
        print(f"{odds[number] / odds.sum():6.1%}  {names.get(str(number), f'class {number}')}")


if __name__ == "__main__":
    main()
