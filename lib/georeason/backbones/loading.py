"""From a Hub name or a local folder to a backbone."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from georeason.backbones.base import Backbone
from georeason.backbones.frames import Frame
from georeason.backbones.qwen import Qwen3VL, Qwen25VL
from georeason.backbones.smolvlm import SmolVLM
from georeason.errors import InputError

FAMILIES: dict[str, type[Backbone]] = {"qwen2_5_vl": Qwen25VL, "qwen3_vl": Qwen3VL, "idefics3": SmolVLM}


def wrap(model: Any, processor: Any, image_tokens: int, frame: Frame | None = None) -> Backbone:
    return FAMILIES[model.config.model_type](model, processor, image_tokens, frame)


def load_backbone(checkpoint: str, image_tokens: int, frame: Frame | None = None) -> Backbone:
    """In bf16 on a GPU, and in fp32 on a CPU."""
    try:
        config = AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load model {checkpoint!r}. Give a Hub name or a model's folder.\n{error}") from None
    if config.model_type not in FAMILIES:
        raise InputError(f"{checkpoint} is a {config.model_type} model. Choose one of: {', '.join(FAMILIES)}.")
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=dtype, device_map=device)
    return wrap(model, AutoProcessor.from_pretrained(checkpoint, trust_remote_code=False), image_tokens, frame)
