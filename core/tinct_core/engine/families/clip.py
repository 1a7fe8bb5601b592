"""What the families with CLIP text encoders share."""

from collections.abc import Sequence
from typing import Any

ATTENTION = r"self_attn\.(q|k|v|out)_proj"
FEED_FORWARD = r"mlp\.fc[12]"


def run_clip(tokenizer: Any, encoder: Any, captions: Sequence[str]) -> Any:
    tokens = tokenizer(list(captions), padding="max_length", truncation=True, return_tensors="pt").to(encoder.device)
    mask = tokens.attention_mask if getattr(encoder.config, "use_attention_mask", False) else None
    return encoder(tokens.input_ids, attention_mask=mask, output_hidden_states=True)


def last_layers(part: str, encoder: Any, count: int) -> list[str]:
    layers = encoder.config.num_hidden_layers
    return [f"{part}.encoder.layers.{index}" for index in range(layers - count, layers)]


def clip_key(prefix: str, layer: str) -> str:
    # Loaders expect `text_model`, which CLIPTextModel no longer has and CLIPTextModelWithProjection still does.
    return f"{prefix}_text_model_" + layer.removeprefix("text_model.").replace(".", "_")
