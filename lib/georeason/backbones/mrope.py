"""The Qwen-VL series and GLM-4.1V: images of any size, with positions on three axes (M-RoPE)."""

from collections.abc import Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

from georeason.backbones.base import NO_FEATURES, Backbone, View
from georeason.backbones.frames import Frame


class Qwen2VL(Backbone):
    native_frame = Frame(extent=1000)
    pointing_request = "Output the bounding box of {} in the image."
    media_tokens: tuple[str, ...] = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")

    def limit_image(self, tokens: int) -> int:
        images = self.processor.image_processor
        pixels = tokens * self.pixels_per_token()
        images.size.shortest_edge = min(images.size.shortest_edge, pixels)  # despite their names, both are areas
        images.size.longest_edge = pixels
        return tokens

    def pixels_per_token(self) -> int:
        images = self.processor.image_processor
        return (images.patch_size * images.merge_size) ** 2

    def encode(self, inputs: Any) -> Sequence[Tensor]:
        output = self.model.model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"], return_dict=True)
        layers = zip(output.pooler_output, *output.get("deepstack_features", ()), strict=True)
        return [torch.stack(features) for features in layers]

    def views(self, inputs: Any, tokens: list[Tensor], sizes: list[tuple[int, int]]) -> list[View]:
        grids, patch = inputs["image_grid_thw"].cpu(), self.processor.image_processor.patch_size
        views = []
        for ids, grid, size in zip(tokens, grids, sizes, strict=True):
            positions, _ = self.model.model.get_rope_index(
                ids[None], mm_token_type_ids=torch.ones_like(ids)[None], image_grid_thw=grid[None]
            )
            resized = int(grid[2]) * patch, int(grid[1]) * patch
            views.append(View(ids, positions[:, 0], NO_FEATURES, size, resized))
        return views


class Qwen25VL(Qwen2VL):
    native_frame = Frame(extent=None)
    pointing_request = "Locate {}, and output its bbox coordinates in JSON format."


class Qwen3VL(Qwen25VL):
    native_frame = Frame(extent=1000)

    @cached_property
    def tag_spellings(self) -> dict[str, str]:
        """The Instruct models have tokens for `<think>` and `</think>`, but only the Thinking ones have learnt them.

        Asked for these tags, they leave them out or write `<tool_call>`, and LoRA trains neither the tokens'
        embeddings nor their rows of the head. `<thinking>` is ordinary text, which they follow.
        """
        unused = "<think>" in self.tokenizer.get_added_vocab() and "<think>" not in self.processor.chat_template
        return {"<think>": "<thinking>", "</think>": "</thinking>"} if unused and self.prompt_version > 1 else {}

    def encoder_output(self, features: Sequence[Tensor]) -> Any:
        embeddings, *deepstack = zip(*features, strict=True)
        return BaseModelOutputWithDeepstackFeatures(pooler_output=embeddings, deepstack_features=deepstack)


class Qwen35(Qwen25VL):
    """Three layers in four have linear attention."""

    native_frame = Frame(extent=1000)
    template_options = MappingProxyType({"enable_thinking": True})  # the small ones would close the reasoning at once

    @property
    def recurrent_layers(self) -> list[nn.Module]:
        return [layer.linear_attn for layer in self.model.get_decoder().layers if hasattr(layer, "linear_attn")]


class Glm4V(Qwen2VL):
    pointing_request = "Give the bounding box of {} as [[x1,y1,x2,y2]]."
    media_tokens = tuple(f"<|{place}{kind}|>" for kind in ("image", "video") for place in ("", "begin_of_", "end_of_"))

    def pixels_per_token(self) -> int:
        """GLM's budget counts a still image once for each frame of a patch."""
        return super().pixels_per_token() * self.processor.image_processor.temporal_patch_size
