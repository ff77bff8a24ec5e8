"""A linear layer's product on a CPU, for the few rows of a decode step."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from georeason.kernels.swapping import StandIn

FEW_ROWS = 64
LARGE = 2**16  # weights; with fewer, rearranging anything costs more than it saves
_MKL = torch.backends.mkl.is_available()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, for which MKL would rearrange the whole weight. As the first factor, it is read as it lies."""
    few = _MKL and weight.is_cpu and weight.numel() >= LARGE and inputs.shape[-2] <= FEW_ROWS
    if not few:
        return F.linear(inputs, weight, bias)
    output = (weight @ inputs.flatten(0, -2).T).T.contiguous().unflatten(0, inputs.shape[:-1])
    return output if bias is None else output + bias


class Linear(StandIn):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.held = layer.weight, layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, *self.held)
