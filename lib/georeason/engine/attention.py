"""Attention over trees, given to unmodified models through transformers' attention interface."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from georeason.backbones import Backbone
from georeason.engine.pack import Pack

NAME = "token_tree"
BLOCK = 128

# (layer, queries [1, heads, length, dim], keys, values, scale) -> [1, length, heads, dim]
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, attend: Attend | None = None, **kw: Any) -> Any:
    if attend is None:  # not our call: the model's own forward and generate work as ever
        return AttentionInterface()["sdpa"](module, q, k, v, mask, **kw)
    return attend(module.layer_idx, q, k, v, kw["scaling"]), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])


def run(backbone: Backbone, tokens: Tensor, positions: Tensor, features: Sequence[Tensor], attend: Attend) -> Tensor:
    """One forward pass of the language model, with `attend` as its attention."""
    if backbone.model.config.text_config._attn_implementation != NAME:
        backbone.model.set_attn_implementation({"text_config": NAME})
    device = backbone.device
    unused = torch.empty(1, 1, 1, 1, device=device)  # given a 4-D mask, transformers builds none of its own
    return backbone.forward(tokens.to(device), positions.to(device), features, attention_mask=unused, attend=attend)


class PackedAttention:
    """Ancestors-only attention, a block of queries at a time.

    A block attends only to the keys that some query of it can see, so work grows with the
    length of the paths and not with the square of the whole pack.
    """

    def __init__(self, pack: Pack, device: torch.device, places: Tensor | None = None) -> None:
        """`places` are those of the queries, if not every token asks. The keys are always the whole pack's."""
        keys, self.masks = [], []
        for queries in (torch.arange(len(pack.tokens)) if places is None else places).split(BLOCK):
            near = (pack.ends[: queries[-1] + 1] > queries[0]).nonzero()[:, 0]
            mask = pack.sees(queries[:, None], near)
            keys.append(near[seen := mask.any(0)])
            self.masks.append(mask[:, seen].to(device))
        self.keys, self.counts = torch.cat(keys).to(device), [len(block) for block in keys]

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        # One gather for all blocks: the backward pass of each gather fills a tensor the size of the pack.
        keys, values = (x.transpose(1, 2).index_select(1, self.keys).transpose(1, 2) for x in (k, v))
        if q.is_cuda:  # the CUDA kernel that takes a mask does not take grouped heads
            keys, values = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (keys, values))
        blocks = zip(
            q.split(BLOCK, 2), keys.split(self.counts, 2), values.split(self.counts, 2), self.masks, strict=True
        )
        outputs = [F.scaled_dot_product_attention(*block, scale=scale, enable_gqa=not q.is_cuda) for block in blocks]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)
