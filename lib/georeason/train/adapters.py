"""LoRA adapters on a backbone. One trains, and any number of frozen ones share its base weights."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_module_weight
from safetensors.torch import load_file
from torch import nn

from georeason.backbones import Backbone
from georeason.backbones.base import PROJECTORS
from georeason.settings.configs import Trains
from georeason.support.errors import InputError
from georeason.train.all_weights import AllWeights

TRAINED = "default"  # peft's name for the first adapter
Frozen = Callable[[], AbstractContextManager[None]]  # inside a call, the model has other weights


def new_adapter(
    backbone: Backbone, rank: int, alpha: float, dropout: float = 0.0, seed: int = 0, trains: Trains = "language"
) -> PeftModel:
    """On the language model, and on the projector or the whole tower too. For `all`, what stands in for an adapter."""
    torch.manual_seed(seed)
    if trains == "all":
        return AllWeights(backbone)
    tower = [] if trains == "language" else backbone.tower_linears()
    if trains == "projector" and not (tower := [name for name in tower if any(part in name for part in PROJECTORS)]):
        raise InputError("This model's projector has no linear layer for LoRA. Set trains=tower or trains=all.")
    targets = "|".join([backbone.language_linears(), *map(re.escape, tower)])
    config = LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=targets)
    return get_peft_model(backbone.model, config)


def merge_adapter(model: nn.Module) -> None:
    """Leave a plain model that answers alike. 4-bit weights become the values that they stood for."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, LoraLayer):
            base = layer.get_base_layer()
            plain = nn.Linear(base.in_features, base.out_features, device="meta")
            dtype = base.weight.dtype if base.weight.is_floating_point() else torch.float32
            weight = (dequantize_module_weight(base) + layer.get_delta_weight(TRAINED)).detach().to(dtype)
            plain.weight, plain.bias = nn.Parameter(weight, requires_grad=False), base.bias
            model.set_submodule(name, plain)


def load_adapter(backbone: Backbone, folder: Path) -> PeftModel:
    return PeftModel.from_pretrained(backbone.model, str(folder), is_trainable=True)


def load_weights(model: PeftModel, folder: Path, name: str = TRAINED) -> None:
    """Give an adapter those of a stored one of its shape."""
    set_peft_model_state_dict(model, load_file(folder / "adapter_model.safetensors"), name)


def without_dropout(model: PeftModel) -> None:
    """A shared prefix cannot have a mask for each sample."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0


class FrozenAdapter:
    """A further named adapter, such as a KL reference or a verifier. Inside a call, the model uses it.

    A new one changes nothing, so it stands for the base model.
    """

    def __init__(self, model: PeftModel, config: LoraConfig | None = None) -> None:
        if isinstance(model, AllWeights):
            raise InputError(
                "This method keeps a second model on the policy's base weights, which trains=all would change. "
                "Set trains=tower, or give the method a model of its own."
            )
        self.name = f"frozen{len(model.peft_config)}"
        model.add_adapter(self.name, replace(config or model.peft_config[TRAINED], lora_dropout=0.0))
        self._layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
        self._switch(TRAINED)

    @classmethod
    def copy_of(cls, model: PeftModel) -> Frozen:
        """Of what trains, as it is now."""
        if isinstance(model, AllWeights):
            return model.frozen()
        weights, frozen = get_peft_model_state_dict(model, save_embedding_layers=False), cls(model)
        set_peft_model_state_dict(model, weights, frozen.name)
        return frozen

    @classmethod
    def stored(cls, model: PeftModel, folder: Path) -> Self:
        frozen = cls(model, LoraConfig.from_pretrained(str(folder)))
        load_weights(model, folder, frozen.name)
        return frozen

    @contextmanager
    def __call__(self) -> Iterator[None]:
        self._switch(self.name)
        try:
            yield
        finally:
            self._switch(TRAINED)

    def _switch(self, name: str) -> None:
        for layer in self._layers:  # the model's own set_adapter would walk all its modules three times
            layer.set_adapter(name, inference_mode=name != TRAINED)
