"""Qwen2.5-VL and Qwen3-VL: images of any size, with positions on three axes (M-RoPE)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

from georeason.backbones.base import Backbone, View
from georeason.backbones.frames import Frame


class Qwen25VL(Backbone):
    native_frame = Frame(extent=None)
    media_tokens = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")

    def limit_image(self, tokens: int) -> None:
        images = self.processor.image_processor
        pixels = tokens * (images.patch_size * images.merge_size) ** 2
        images.size.shortest_edge = min(images.size.shortest_edge, pixels)  # despite their names, both are areas
        images.size.longest_edge = pixels

    def views(self, inputs: Any, tokens: list[Tensor], sizes: list[tuple[int, int]]) -> list[View]:
        grids, patch = inputs["image_grid_thw"], self.processor.image_processor.patch_size
        output = self.model.model.get_image_features(inputs["pixel_values"], grids, return_dict=True)
        layers = zip(output.pooler_output, *output.get("deepstack_features", ()), strict=True)
        views = []
        for ids, grid, features, size in zip(tokens, grids.cpu(), layers, sizes, strict=True):
            positions, _ = self.model.model.get_rope_index(
                ids[None], mm_token_type_ids=torch.ones_like(ids)[None], image_grid_thw=grid[None]
            )
            resized = int(grid[2]) * patch, int(grid[1]) * patch
            views.append(View(ids, positions[:, 0], torch.stack(features), size, resized))
        return views


class Qwen3VL(Qwen25VL):
    native_frame = Frame(extent=1000)

    def encoder_output(self, features: Sequence[Tensor]) -> Any:
        embeddings, *deepstack = zip(*features, strict=True)
        return BaseModelOutputWithDeepstackFeatures(pooler_output=embeddings, deepstack_features=deepstack)
