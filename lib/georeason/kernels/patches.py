"""The Qwen series' towers embed each patch by a 3-D convolution that covers it whole, which is one matrix product."""

from contextlib import AbstractContextManager

import torch.nn.functional as F
from torch import Tensor, nn

from georeason.backbones import Backbone
from georeason.backbones.mrope import Qwen2VL
from georeason.kernels.swapping import swapped


def patch_products(backbone: Backbone) -> AbstractContextManager[None]:
    """For patches of several frames, as all published towers have."""
    embeddings = [backbone.model.model.visual.patch_embed] if isinstance(backbone, Qwen2VL) else []
    return swapped([(each, "proj", _Product(each.proj)) for each in embeddings if each.temporal_patch_size > 1])


class _Product(nn.Module):
    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self.weight, self.bias = convolution.weight, convolution.bias

    def forward(self, patches: Tensor) -> Tensor:
        return F.linear(patches.flatten(1), self.weight.flatten(1), self.bias)
