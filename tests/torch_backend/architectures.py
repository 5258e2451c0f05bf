"""Models from transformers, in small configurations with random weights."""

from needs import need_module
from torch_backend.harness import torch

transformers = need_module("transformers")

BLOCKS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
TEXT = {**BLOCKS, "vocab_size": 50, "pad_token_id": 0}
SMALL = {
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1]},
    "mobilenet_v2": {"depth_multiplier": 0.25, "initializer_range": 0.2},
    "vit": {**BLOCKS, "image_size": 32, "patch_size": 8},
    "bert": TEXT,
    "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 50},
}


def small(name, **settings):
    config = transformers.AutoConfig.for_model(name, **{**SMALL[name], **settings})
    return transformers.AutoModel.from_config(config).eval()


def example(model, size=32, batch=2):
    """Random inputs. The second text is padded."""
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(batch, 3, size, size).to(model.device, model.dtype)}
    tokens = torch.randint(1, 50, (batch, 12), device=model.device)
    mask = torch.ones_like(tokens)
    mask[1, 9:] = 0
    return {"input_ids": tokens, "attention_mask": mask}
