"""Small networks of many architectures, from transformers, with weights and sizes of input drawn from a seed."""

from __future__ import annotations

import random
from typing import Any

import torch

from benchmarks.layers import Layer, Positions

VOCABULARY = 4000
_BLOCKS = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 768}
_WORDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {**_BLOCKS, **_WORDS, "use_cache": False}
_STAGES = {"hidden_sizes": [32, 64, 128, 256], "depths": [1, 1, 2, 1]}

# What each reads, its class, and what differs from its default configuration.
ARCHITECTURES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "bert": ("text", "BertModel", {**_BLOCKS, **_WORDS}),
    "deberta": ("text", "DebertaV2Model", {**_BLOCKS, **_WORDS, "relative_attention": True, "pos_att_type": ["c2p"]}),
    "t5": ("text", "T5EncoderModel", {**_WORDS, "d_model": 256, "d_ff": 768, "num_layers": 2, "num_heads": 4}),
    "gpt2": ("text", "GPT2Model", {**_WORDS, "n_embd": 256, "n_layer": 2, "n_head": 4, "use_cache": False}),
    "llama": ("text", "LlamaModel", {**_DECODER, "num_key_value_heads": 2}),
    "vit": ("image", "ViTModel", _BLOCKS),
    "swin": ("image", "SwinModel", {"embed_dim": 48, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}),
    "segformer": ("image", "SegformerModel", {"depths": [1, 1, 1, 1]}),
    "convnext": ("image", "ConvNextModel", {**_STAGES, "layer_scale_init_value": 1.0}),
    "resnet": ("image", "ResNetModel", {**_STAGES, "embedding_size": 32, "layer_type": "basic"}),
    "regnet": ("image", "RegNetModel", {**_STAGES, "groups_width": 16}),
    "mobilenet": ("image", "MobileNetV2Model", {"depth_multiplier": 0.5}),
    "poolformer": ("image", "PoolFormerModel", {**_STAGES, "layer_scale_init_value": 1.0}),
    "wav2vec2": ("sound", "Wav2Vec2Model", {**_BLOCKS, "conv_dim": [64] * 7, "num_conv_pos_embeddings": 32}),
}


class _HiddenStates(torch.nn.Module):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Without a mask, a decoder looks for packed sequences, which the tracing exporter cannot follow.
        masks = {} if x.is_floating_point() else {"attention_mask": torch.ones_like(x)}
        return self.network(x, **masks)[0]


def architecture(name: str, batch: int, seed: int) -> Layer:
    import transformers

    reads, kind, settings = ARCHITECTURES[name]
    draw = random.Random(f"{name} {seed}")
    if reads == "image":
        side = 16 * draw.randint(4, 7)
        form, settings = (batch, 3, side, side), settings | {"image_size": side}
    elif reads == "text":
        form = Positions((batch, draw.randint(30, 90)), VOCABULARY)
    else:
        form = (batch, draw.randint(8000, 16000))
    torch.manual_seed(seed)
    model = getattr(transformers, kind)
    module = _HiddenStates(model(model.config_class(**settings))).requires_grad_(False)
    if reads == "image":
        # Without statistics that fit its weights, an image would fade away on the way through.
        torch.optim.swa_utils.update_bn([torch.randn(4, *form[1:])], module)
    return Layer(module.eval(), [form], has_layouts=reads == "image")
