"""LoRA adapters on a backbone's language model."""

from collections.abc import Iterator
from contextlib import contextmanager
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


class Snapshot:
    """An adapter's weights as they are now. Calling it gives a block in which the model has them again."""

    def __init__(self, adapter: PeftModel) -> None:
        self.frozen = {weight: weight.detach().clone() for weight in adapter.parameters() if weight.requires_grad}

    @contextmanager
    def __call__(self) -> Iterator[None]:
        current = {weight: weight.data for weight in self.frozen}
        try:
            for weight, frozen in self.frozen.items():
                weight.data = frozen
            yield
        finally:
            for weight, data in current.items():
                weight.data = data
