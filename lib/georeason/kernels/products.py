"""A linear layer's product on a CPU, without gradients.

`F.linear` rearranges the whole weight every time, which is half the work for a decode step's few rows.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from georeason.kernels.swapping import StandIn

FEW_ROWS = 64
LARGE = 2**16  # weights; with fewer, avoiding that costs more than it saves
MOST_PACKED = 2**23  # weights; with more, a copy would cost much time and memory
_MKL = torch.backends.mkl.is_available()
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")

Product = Callable[[Tensor], Tensor]


class Linear(StandIn):
    def __init__(self, weight: Tensor, bias: Tensor | None, may_copy: bool = False) -> None:
        super().__init__()
        self.weight, self.bias, self.may_copy = weight.detach(), None if bias is None else bias.detach(), may_copy
        self.out_features, self.large = len(weight), _MKL and weight.is_cpu and weight.numel() >= LARGE

    @cached_property
    def packed_product(self) -> Product | None:
        return packed(self)

    def forward(self, inputs: Tensor) -> Tensor:
        few = inputs.shape[-2] <= FEW_ROWS
        if few and self.packed_product:
            return self.packed_product(inputs)
        if not (few and self.large):
            return F.linear(inputs, self.weight, self.bias)
        # As the first factor, the weight is read as it lies.
        output = (self.weight @ inputs.flatten(0, -2).T).T.contiguous().unflatten(0, inputs.shape[:-1])
        return output if self.bias is None else output.add_(self.bias)


def packed(*layers: Any) -> Product | None:
    """These layers' outputs side by side, from one copy of their weights in oneDNN's layout, if that is worth it."""
    if not (_ONEDNN and all(isinstance(each, Linear) and each.may_copy and each.weight.is_cpu for each in layers)):
        return None
    if not LARGE <= sum(layer.weight.numel() for layer in layers) <= MOST_PACKED:
        return None
    weight = torch.ops.mkldnn._reorder_linear_weight(torch.cat([layer.weight for layer in layers]))
    bias = torch.cat([torch.zeros(each.out_features) if each.bias is None else each.bias for each in layers])
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: product(inputs, weight, bias, "none", [], "")
