"""The engine's passes use a merged copy of each LoRA layer: one product in place of three, and no sums.

Only in fp32 on a CPU, since bf16 would round small updates away, and only while the copies stay small.
The base weights are never written to.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from georeason.backbones import Backbone

MAX_BYTES = 2**30
PACKED_FROM = 2**16  # weights; for fewer, oneDNN's call costs more than it saves
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


@contextmanager
def merged(backbone: Backbone, inference: bool = False) -> Iterator[None]:
    """Unless for `inference`, it is the same with and without gradients: a policy and its equal agree to the bit."""
    if backbone.head.weight.dtype != torch.float32 or backbone.head.weight.is_cuda:
        yield
        return
    layers = [
        (parent, name, layer)
        for parent in backbone.model.get_decoder().modules()
        for name, layer in parent._modules.items()
        if isinstance(layer, lora.Linear) and is_plain(layer) and not is_dropping(layer)
    ]
    large = sum(layer.weight.nbytes for *_, layer in layers) > MAX_BYTES
    if large or backbone.model.is_activation_checkpointing:  # that runs the layers again, after this block has ended
        layers = []
    try:
        for parent, name, layer in layers:
            setattr(parent, name, _Merged(layer, inference))
        yield
    finally:
        for parent, name, layer in layers:
            setattr(parent, name, layer)


def is_dropping(layer: lora.LoraLayer) -> bool:
    return any(dropout.training and getattr(dropout, "p", 0) for dropout in layer.lora_dropout.values())


def is_plain(layer: lora.LoraLayer) -> bool:
    """Whether it adds one ordinary adapter's product to the base layer's."""
    special = layer.disable_adapters or layer.merged or layer.lora_variant or any(layer.lora_bias.values())
    return not special and len(layer.active_adapters) == 1 and layer.active_adapters[0] in layer.lora_A


class _Merged(nn.Module):
    def __init__(self, layer: lora.Linear, inference: bool) -> None:
        super().__init__()
        [name] = layer.active_adapters
        down, up, scale = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
        weight = torch.addmm(layer.weight, up.detach(), down.detach(), alpha=scale)
        # A plain product rearranges its weight every time, which is half the work for a decode step's few rows.
        if inference and _ONEDNN and weight.is_cpu and weight.numel() >= PACKED_FROM:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight)
        self.held = weight, layer.bias, down, up, scale

    def forward(self, inputs: Tensor) -> Tensor:
        weight, bias, *_ = self.held
        if weight.is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return _Product.apply(inputs, *self.held) if torch.is_grad_enabled() else F.linear(inputs, weight, bias)


class _Product(torch.autograd.Function):
    """x (W + s B A)ᵀ, with the gradients of A and B, and never the full-size one of their product."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, down: Tensor, up: Tensor, scale: float) -> Any:
        ctx.save_for_backward(inputs, weight, down, up)
        ctx.scale = scale
        return F.linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        inputs, weight, down, up = ctx.saved_tensors
        x, dy = inputs.flatten(0, -2), gradients[0].flatten(0, -2)
        dx = gradients[0] @ weight if ctx.needs_input_grad[0] else None
        return dx, None, None, ctx.scale * (up.T @ dy.T @ x), ctx.scale * (down @ x.T @ dy).T, None
