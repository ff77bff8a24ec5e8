"""LoRA adapters on a backbone's language model."""

from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from georeason.backbones import Backbone


def new_adapter(backbone: Backbone, rank: int, alpha: float, dropout: float = 0.0, seed: int = 0) -> PeftModel:
    torch.manual_seed(seed)
    config = LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=backbone.language_linears())
    return get_peft_model(backbone.model, config)


def load_adapter(backbone: Backbone, folder: Path) -> PeftModel:
    return PeftModel.from_pretrained(backbone.model, str(folder), is_trainable=True)
