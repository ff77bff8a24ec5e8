"""A linear layer's product on a CPU, without gradients.

`F.linear` rearranges the whole weight every time, which is half the work for a decode step's few rows.
"""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from georeason.kernels.swapping import StandIn

FEW_ROWS = 64
LARGE = 2**16  # weights; with fewer, avoiding that costs more than it saves
PACKED = range(2 * LARGE, 2**23)  # the sizes of weight that are worth a copy, rearranged once for oneDNN
_MKL = torch.backends.mkl.is_available()
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


class Linear(StandIn):
    def __init__(self, weight: Tensor, bias: Tensor | None, may_copy: bool = False) -> None:
        super().__init__()
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        self.out_features, self.large = len(weight), _MKL and weight.is_cpu and weight.numel() >= LARGE
        self.packs = may_copy and _ONEDNN and weight.is_cpu and weight.numel() in PACKED

    @cached_property
    def packed(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.shape[-2] > FEW_ROWS or not (self.packs or self.large):
            return F.linear(inputs, self.weight, self.bias)
        if self.packs:
            return torch.ops.mkldnn._linear_pointwise.default(inputs, self.packed, self.bias, "none", [], "")
        # As the first factor, the weight is read as it lies.
        output = (self.weight @ inputs.flatten(0, -2).T).T.contiguous().unflatten(0, inputs.shape[:-1])
        return output if self.bias is None else output.add_(self.bias)
