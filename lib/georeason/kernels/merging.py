"""The language model's layers on a CPU. A merged copy of each LoRA layer takes one product in place of three.

Only in fp32, since bf16 would round small updates away, and only while the copies stay small.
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
from georeason.kernels.lean import LeanMlp, lean_attentions, lean_norms
from georeason.kernels.products import Linear
from georeason.kernels.swapping import StandIn, Swap, swapped

MAX_BYTES = 2**30


@contextmanager
def merged(backbone: Backbone, inference: bool = False) -> Iterator[None]:
    """Unless for `inference`, it is the same with and without gradients: a policy and its equal agree to the bit."""
    weight, decoder = backbone.head.weight, backbone.model.get_decoder()
    # Checkpointing runs the layers again, after this block has ended.
    if weight.dtype != torch.float32 or weight.is_cuda or backbone.model.is_activation_checkpointing:
        yield
        return
    children = [(parent, *child) for parent in decoder.modules() for child in parent._modules.items()]
    adapted = [(parent, name, layer) for parent, name, layer in children if isinstance(layer, lora.LoraLayer)]
    copies_fit = sum(layer.weight.nbytes for *_, layer in adapted) <= MAX_BYTES
    swaps: list[Swap] = [
        (parent, name, _stand_in(layer, copies_fit, inference))
        for parent, name, layer in adapted
        if isinstance(layer, lora.Linear) and is_plain(layer)
    ]
    if inference:
        plain = [child for child in children if not isinstance(child[0], lora.LoraLayer | nn.ModuleDict)]
        for parent, name, layer in [*plain, (backbone.model, "lm_head", backbone.head)]:
            if type(layer) is nn.Linear:  # one that is wrapped, by an adapter for example, is more than its weight
                swaps.append((parent, name, Linear(layer.weight, layer.bias, may_copy=layer is backbone.head)))
    width = backbone.model.config.text_config.intermediate_size
    mlps = [(layer, "mlp", LeanMlp(layer.mlp, width)) for layer in decoder.layers]
    with swapped([*swaps, *mlps, *lean_norms(decoder), *lean_attentions(decoder)]):
        yield


def _stand_in(layer: lora.Linear, copies_fit: bool, inference: bool) -> nn.Module:
    if copies_fit and not is_dropping(layer):
        joined = _Merged(layer)
        return Linear(*joined.held[:2], may_copy=True) if inference else joined
    apart = _Apart(layer)
    if inference and type(apart.base) is nn.Linear:
        apart.base = Linear(apart.base.weight, apart.base.bias)
    return apart


def is_dropping(layer: lora.LoraLayer) -> bool:
    return any(dropout.training and getattr(dropout, "p", 0) for dropout in layer.lora_dropout.values())


def is_plain(layer: lora.LoraLayer) -> bool:
    """Whether it adds one ordinary adapter's product to the base layer's."""
    special = layer.disable_adapters or layer.merged or layer.lora_variant or any(layer.lora_bias.values())
    return not special and len(layer.active_adapters) == 1 and layer.active_adapters[0] in layer.lora_A


class Lora(nn.Module):
    """peft casts each input to the adapter's fp32, and scales each output. This does both to the small weights."""

    def __init__(self, layer: lora.LoraLayer) -> None:
        super().__init__()
        [name] = layer.active_adapters
        self.base, self.scale = layer.base_layer, layer.scaling[name]
        self.down, self.up, self.dropouts, self.name = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout, name

    def forward(self, inputs: Tensor) -> Tensor:
        kept = inputs if torch.compiler.is_compiling() else self.dropouts[self.name](inputs)
        down, up = self.down.weight.to(inputs.dtype), (self.scale * self.up.weight).to(inputs.dtype)
        return self.base(inputs) + F.linear(F.linear(kept, down), up)


class _Apart(Lora):
    """The adapter's product is added as it is computed, which saves two passes over the output."""

    def forward(self, inputs: Tensor) -> Tensor:
        low = self.down(self.dropouts[self.name](inputs).flatten(0, -2))
        output = self.base(inputs.flatten(0, -2)).addmm_(low, self.up.weight.T, alpha=self.scale)
        return output.unflatten(0, inputs.shape[:-1])


class _Merged(StandIn):
    def __init__(self, layer: lora.Linear) -> None:
        super().__init__()
        [name] = layer.active_adapters
        down, up, scale = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
        self.held = torch.addmm(layer.weight, up.detach(), down.detach(), alpha=scale), layer.bias, down, up, scale

    def forward(self, inputs: Tensor) -> Tensor:
        weight, bias, *_ = self.held
        return _Product.apply(inputs, *self.held) if torch.is_grad_enabled() else F.linear(inputs, weight, bias)


class _Product(torch.autograd.Function):
    """x (W + s B A)ᵀ, with the gradients of A and B, and that of their product only if it is the cheaper way."""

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
        if weight.numel() < 2 * (down.numel() + up.numel()):
            whole = ctx.scale * (dy.T @ x)
            return dx, None, None, up.T @ whole, whole @ down.T, None
        return dx, None, None, ctx.scale * (up.T @ dy.T @ x), ctx.scale * (down @ x.T @ dy).T, None
