"""LoRA dropout whose mask depends on the step, the layer and the token's position, and not on the batch.

So micro-batches, processes and resuming leave the gradient as it is.
"""

from typing import Any

import torch
from peft import PeftModel
from peft.tuners import lora
from torch import Tensor, nn

from georeason.backbones import Backbone
from georeason.kernels.lean import at_hand

MASKS = 257  # drawn for each layer and step; a prime, so that an image's rows do not line up
STRIDES = (1, 16, 64)  # of the position's axes


class SeededDropout:
    """Replaces an adapter's dropout. Set `seed` before each step."""

    def __init__(self, backbone: Backbone, adapter: PeftModel) -> None:
        self.seed, self.rows = 0, torch.empty(0)
        layers = [m.lora_dropout for m in backbone.model.get_decoder().modules() if isinstance(m, lora.LoraLayer)]
        for number, layer in enumerate(layers):
            layer.update(
                {name: _Layer(dropout.p, self, number) for name, dropout in layer.items() if getattr(dropout, "p", 0)}
            )
        for module in adapter.modules():
            if type(module) is nn.Dropout:  # the tower's, whose patches have no such position
                module.p = 0.0
        backbone.model.model.register_forward_pre_hook(self._read_positions, with_kwargs=True)

    def _read_positions(self, model: nn.Module, _: Any, inputs: dict[str, Any]) -> None:
        if model.training and inputs.get("position_ids") is not None:
            self.rows = sum(map(torch.mul, inputs["position_ids"].flatten(1), STRIDES), torch.tensor(0)) % MASKS


class _Layer(nn.Dropout):
    def __init__(self, p: float, source: SeededDropout, number: int) -> None:
        super().__init__(p)
        self.source, self.number = source, number
        self.drawn: dict[int, Tensor] = {}  # the masks of this step, for its other micro-batches

    def forward(self, inputs: Tensor) -> Tensor:
        if not (self.training and self.p):
            return inputs
        seed = hash((self.source.seed, self.number))
        if (kept := self.drawn.get(seed)) is None:
            generator = torch.Generator(inputs.device).manual_seed(seed)
            kept = torch.rand(MASKS, inputs.shape[-1], generator=generator, device=inputs.device) >= self.p
            self.drawn = {seed: kept} if inputs.is_cpu else {}  # a GPU draws quickly, and has no memory to spare
        return _Dropped.apply(inputs, kept, at_hand(self.source.rows), self.p)


class _Dropped(torch.autograd.Function):
    """It keeps the few masks for the backward pass, and not one for each token."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, kept: Tensor, rows: Tensor, p: float) -> Any:
        ctx.masks = kept, rows, p
        return _dropped(inputs, *ctx.masks)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return _dropped(gradients[0], *ctx.masks), None, None, None


def _dropped(x: Tensor, kept: Tensor, rows: Tensor, p: float) -> Tensor:
    return (kept / (1 - p)).index_select(0, rows).mul_(x.flatten(0, -2)).to(x.dtype).view_as(x)
