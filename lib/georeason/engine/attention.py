"""Attention over trees, given to unmodified models through transformers' attention interface."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from georeason.backbones import Backbone
from georeason.engine.pack import Pack
from georeason.engine.recurrent import Recur, accept_trees
from georeason.kernels.flash import FlashTreeAttention, flash_fits_trees, without_cudnn
from georeason.kernels.fused import fused
from georeason.kernels.lean import LeanMlp, OnlyAt, among_zeros
from georeason.kernels.segments import SegmentAttention, segments_of
from georeason.kernels.swapping import swapped

NAME = "token_tree"
BLOCK, SMALL_TREE = 128, 512  # tokens. Small trees take half blocks on a CPU, which then span fewer trees
LONG_SEGMENT = 128  # tokens, on average. With shorter ones, masks cost less than a call for each

# (layer, queries [1, heads, length, dim], keys, values, scale) -> [1, length, heads, dim]
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, attend: Attend | None = None, **kw: Any) -> Any:
    if attend is None:  # not our call: the model's own forward and generate work as ever
        return AttentionInterface()["sdpa"](module, q, k, v, mask, **kw)
    return attend(module.layer_idx, q, k, v, kw["scaling"]), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])


def run(
    backbone: Backbone,
    tokens: Tensor,
    positions: Tensor,
    features: Sequence[Tensor],
    attend: Attend,
    recur: Recur | None = None,
    decoding: bool = False,
) -> Tensor:
    """One forward pass of the language model, with `attend` as its attention and `recur` as its linear attention."""
    if backbone.model.config.text_config._attn_implementation != NAME:
        backbone.model.set_attn_implementation({"text_config": NAME})
        accept_trees(backbone)
    device = backbone.device
    unused = torch.empty(1, 1, 1, 1, device=device)  # given a 4-D mask, transformers builds none of its own
    ours = {"attention_mask": unused, "attend": attend} | ({"recur": recur} if recur else {})
    with fused(backbone, len(tokens), decoding):
        return backbone.forward(tokens.to(device), positions.to(device), features, **ours)


def run_pack(
    backbone: Backbone,
    pack: Pack,
    wanted: Tensor,
    features: Sequence[Tensor],
    recur: Recur | None,
    fresh: Tensor | None = None,
    with_earlier: Callable[[int, Tensor, Tensor], Sequence[Tensor]] = lambda layer, *pair: pair,
) -> Tensor:
    """The last hidden states of a pack's tokens, of which only those at the places `wanted` may be read.

    Of the other tokens, the last layer needs just the keys and values, so on a CPU it skips most of its work for them.
    If only the places `fresh` pass through the model, `with_earlier` gives a layer's keys and values for all places.
    """
    places, layers = torch.arange(len(pack.tokens)) if fresh is None else fresh, backbone.model.get_decoder().layers
    kept, attention = torch.isin(places, wanted).nonzero()[:, 0], tree_attention(pack, backbone, fresh)
    skipping = isinstance(layers[-1].mlp, LeanMlp) and 0 < len(kept) < len(places)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        k, v = with_earlier(layer, k, v)
        if not (skipping and layer == len(layers) - 1):
            return attention(layer, q, k, v, scale)
        output = tree_attention(pack, backbone, places[kept])(layer, q.index_select(2, kept), k, v, scale)
        return among_zeros(output, kept, len(places))

    plain = fresh is None and not skipping  # a compiled layer must be handed the attention itself
    with swapped([(layers[-1], "mlp", OnlyAt(layers[-1].mlp, kept))] if skipping else []):
        tokens, positions = pack.tokens[places], pack.positions[:, places]
        return run(backbone, tokens, positions, features, attention if plain else attend, recur)


def tree_attention(pack: Pack, backbone: Backbone, places: Tensor | None = None) -> Attend:
    """Each token attends to its ancestors. `places` are those of the queries, if not every token asks."""
    if backbone.windows:
        kinds = {size: PackedAttention(pack, backbone, places, size) for size in {None, *backbone.windows.values()}}
        return lambda layer, *inputs: kinds[backbone.windows.get(layer)](layer, *inputs)
    if backbone.causal_images and flash_fits_trees(backbone):
        return FlashTreeAttention(pack.ends, backbone.device, places)
    if backbone.causal_images and backbone.head.weight.is_cpu and backbone.head.weight.dtype == torch.float32:
        queries = torch.arange(len(pack.tokens)) if places is None else places
        if LONG_SEGMENT * len(segments := segments_of(pack.ends, queries)) <= len(queries):
            return SegmentAttention(segments)
    return PackedAttention(pack, backbone, places)


class PackedAttention:
    """Ancestors-only attention, a block of queries at a time.

    A block attends only to the keys that some query of it can see, so work grows with the
    length of the paths and not with the square of the whole pack.
    """

    def __init__(self, pack: Pack, backbone: Backbone, places: Tensor | None = None, window: int | None = None) -> None:
        keys, self.masks, device = [], [], backbone.device
        self.block = BLOCK // 2 if device.type == "cpu" and len(pack.tokens) < SMALL_TREE * len(pack.spans) else BLOCK
        reach = torch.arange(len(pack.tokens)) if backbone.causal_images else _image_ends(pack, backbone)
        for queries in (torch.arange(len(pack.tokens)) if places is None else places).split(self.block):
            near = (pack.ends[: reach[queries[-1]] + 1] > queries[0]).nonzero()[:, 0]
            mask = pack.sees(reach[queries, None], near)
            if window:
                mask &= pack.positions[0, near] > pack.positions[0, queries, None] - window
            keys.append(near[seen := mask.any(0)])
            # As numbers, since each layer would otherwise convert it, and keep its copy for the backward pass.
            self.masks.append(torch.where(mask[:, seen].to(device), 0.0, -torch.inf).to(backbone.head.weight.dtype))
        self.keys, self.counts = torch.cat(keys).to(device), [len(block) for block in keys]

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        # One gather for all blocks: the backward pass of each gather fills a tensor the size of the pack.
        keys, values = (x.transpose(1, 2).index_select(1, self.keys).transpose(1, 2) for x in (k, v))
        blocks = zip(
            q.split(self.block, 2), keys.split(self.counts, 2), values.split(self.counts, 2), self.masks, strict=True
        )
        return torch.cat([_block(*block, scale) for block in blocks]).flatten(1, 2)[None]


def _image_ends(pack: Pack, backbone: Backbone) -> Tensor:
    """For a token of an image, the place of that image's last token, whose keys it reads. For any other, its own."""
    places, inside = torch.arange(len(pack.tokens)), pack.tokens == backbone.model.config.image_token_id
    is_last = ~(inside & F.pad(inside[1:], (0, 1)))
    return places[is_last][torch.searchsorted(places[is_last], places)]


def _block(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """`[queries, kv heads, group, dim]`. Each query head is shown keys of its own.

    With grouped heads, the CUDA kernel takes no mask, and the CPU's backward pass has work for one thread a group.
    """
    grouped = q.squeeze(0).unflatten(0, (k.shape[1], -1))
    k, v = (x.transpose(0, 1).expand(-1, grouped.shape[1], -1, -1) for x in (k, v))
    if q.is_cuda:
        k, v = k.contiguous(), v.contiguous()
    with without_cudnn() if q.is_cuda else nullcontext():
        return F.scaled_dot_product_attention(grouped, k, v, mask, scale=scale).permute(2, 0, 1, 3)
