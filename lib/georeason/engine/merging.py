"""Sampling and verifying use a merged copy of each LoRA layer: one product in place of three.

Only in fp32, since bf16 would round small updates away, and only while the copies stay small.
The base weights are never written to.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft.tuners import lora
from torch import nn

from georeason.backbones import Backbone

MAX_BYTES = 2**30


@contextmanager
def merged(backbone: Backbone) -> Iterator[None]:
    layers = [
        (parent, name, layer)
        for parent in backbone.model.get_decoder().modules()
        for name, layer in parent.named_children()
        if isinstance(layer, lora.Linear) and not (layer.disable_adapters or layer.merged or layer.lora_variant)
    ]
    weights = [layer.weight for *_, layer in layers]
    if any(weight.dtype != torch.float32 for weight in weights) or sum(w.nbytes for w in weights) > MAX_BYTES:
        layers = []
    try:
        for parent, name, layer in layers:
            setattr(parent, name, _Merged(layer))
        yield
    finally:
        for parent, name, layer in layers:
            setattr(parent, name, layer)


class _Merged(nn.Module):
    @torch.no_grad()
    def __init__(self, layer: lora.Linear) -> None:
        super().__init__()
        updates = (layer.get_delta_weight(name) for name in layer.active_adapters if name in layer.lora_A)
        self.held = sum(updates, layer.weight.detach()), layer.bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(inputs, *self.held)
