"""Gemma 3: one square image whose tokens see each other, and layers that mostly look back over a window."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from georeason.backbones.base import Backbone, View
from georeason.backbones.frames import Frame


class Gemma3(Backbone):
    native_frame = Frame(extent=1000)  # it has learnt none
    media_tokens = ("<start_of_image>", "<image_soft_token>", "<end_of_image>")
    pointing_request = ""
    image_margin = "\n\n"
    causal_images = False

    def limit_image(self, tokens: int) -> int:
        return self.model.config.mm_tokens_per_image

    def views(self, inputs: Any, tokens: list[Tensor], sizes: list[tuple[int, int]]) -> list[View]:
        """Without the margins, which are one token with any line break beside them."""
        firsts = [ids.tolist().index(self.tokenizer.boi_token_id) for ids in tokens]
        marked = [ids[first : first + self.image_tokens + 2] for ids, first in zip(tokens, firsts, strict=True)]
        return super().views(inputs, marked, sizes)

    def encoder_output(self, features: Sequence[Tensor]) -> Any:
        return BaseModelOutputWithPooling(pooler_output=torch.cat(list(features), dim=1))

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The tokenizer's own end token ends a document, not a turn."""
        return list(dict.fromkeys([self.tokenizer.convert_tokens_to_ids("<end_of_turn>"), *super().stop_tokens]))

    @cached_property
    def windows(self) -> dict[int, int]:
        layers = enumerate(self.model.get_decoder().layers)
        return {number: layer.self_attn.sliding_window for number, layer in layers if layer.self_attn.is_sliding}
