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
    "llama": {**TEXT, "num_key_value_heads": 1},
    "t5": {"d_model": 32, "d_kv": 16, "num_layers": 1, "num_heads": 2, "vocab_size": 50, "use_cache": False},
    "deberta-v2": {**TEXT, "relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]},
    "bloom": {"hidden_size": 32, "n_layer": 1, "n_head": 2, "vocab_size": 50},
    "mpnet": TEXT,
    "convnext": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "swin": {"image_size": 32, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4},
    "dinov2": {**BLOCKS, "image_size": 48, "patch_size": 8},
    "poolformer": {"num_encoder_blocks": 2, "depths": [1, 1], "hidden_sizes": [8, 16]},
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
    targets = {"decoder_input_ids": tokens[:, :5]} if model.config.is_encoder_decoder else {}
    return {"input_ids": tokens, "attention_mask": mask, **targets}
