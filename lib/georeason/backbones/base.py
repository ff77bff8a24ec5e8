"""What the engine asks of a vision-language model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from georeason.backbones.frames import Frame

_QUERY = "\0"  # marks the query's place while the chat template renders


def conversation(instruction: str, query: str) -> list[dict[str, Any]]:
    """The instruction comes before the image, so that all images of a batch share it."""
    content = [{"type": "text", "text": instruction}, {"type": "image"}, {"type": "text", "text": query}]
    return [{"role": "user", "content": content}]


@dataclass(frozen=True, eq=False)
class View:
    """An image as the language model sees it."""

    tokens: Tensor  # [length]: the placeholders, and any markers around them
    positions: Tensor  # [axes, length], counted from the first of those tokens
    features: Tensor  # [layers, placeholders, width]: the input embeddings, then any added at later layers
    size: tuple[int, int]  # of the original image
    resized: tuple[int, int]


class Backbone(ABC):
    """An unmodified transformers model, its processor, and its box frame. The base weights are frozen."""

    native_frame: Frame
    media_tokens: tuple[str, ...]

    def __init__(self, model: Any, processor: Any, image_tokens: int, frame: Frame | None = None) -> None:
        self.model, self.processor, self.tokenizer = model, processor, processor.tokenizer
        self.image_tokens, self.frame = image_tokens, frame or self.native_frame
        self.model.requires_grad_(False).eval()
        self.limit_image(image_tokens)

    @abstractmethod
    def limit_image(self, tokens: int) -> None:
        """Make the processor scale images down to at most this many tokens."""

    @abstractmethod
    def views(self, inputs: Any, tokens: list[Tensor], sizes: list[tuple[int, int]]) -> list[View]:
        """Run the vision tower on the processor's output."""

    def see(self, images: Sequence[Image.Image]) -> list[View]:
        text = [self.processor.image_token] * len(images)
        inputs = self.processor(
            text=text, images=[[image] for image in images], padding=True, add_special_tokens=False, return_tensors="pt"
        )
        tokens = [row[mask.bool()] for row, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)]
        return self.views(inputs.to(self.device), tokens, [image.size for image in images])

    def encoder_output(self, features: Sequence[Tensor]) -> Any:
        """Cached features in the form in which the model takes them."""
        return BaseModelOutputWithPooling(pooler_output=[layers[0] for layers in features])

    def forward(self, tokens: Tensor, positions: Tensor, features: Sequence[Tensor], **kwargs: Any) -> Tensor:
        """Last hidden states `[length, width]` of one packed sequence.

        Positions are always given: the model would otherwise reuse the offsets of its last `generate`.
        """
        images = {"image": self.encoder_output([f.to(self.device) for f in features])} if features else None
        return self.model.model(
            input_ids=tokens[None],
            position_ids=positions if len(positions) == 1 else positions[:, None],
            mm_encoder_outputs=images,
            use_cache=False,
            **kwargs,
        ).last_hidden_state[0]

    def template(self, instruction: str) -> tuple[list[int], list[int], list[int]]:
        """The chat prompt's tokens before the image, between image and query, and after the query."""
        text = self.processor.apply_chat_template(conversation(instruction, _QUERY), add_generation_prompt=True)
        before, _, rest = text.rpartition(self.processor.image_token)
        parts = self.tokenizer([before, *rest.split(_QUERY)], add_special_tokens=False)["input_ids"]
        return parts[0], parts[1], parts[2]

    def encode_text(self, text: str) -> list[int]:
        """Tokens of a user's text. The spelling of a control token in it stays plain text."""
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    def decode(self, tokens: Sequence[int]) -> str:
        """A completion's text. Special tokens are kept, as answer tags may be among them."""
        text = tokens[:-1] if tokens and tokens[-1] in self.stop_tokens else tokens
        return self.tokenizer.decode(text, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The first one ends an assistant's turn."""
        listed = self.model.generation_config.eos_token_id or []
        return list(dict.fromkeys([self.tokenizer.eos_token_id, *([listed] if isinstance(listed, int) else listed)]))

    @cached_property
    def masked_tokens(self) -> Tensor:
        """The media placeholders, which a completion must never hold."""
        return torch.tensor(self.tokenizer.convert_tokens_to_ids(list(self.media_tokens)), device=self.device)

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    @property
    def head(self) -> nn.Linear:
        return self.model.lm_head

    def language_linears(self) -> str:
        """A pattern for peft: every linear layer of the language model, by full name, so none of the tower's."""
        decoder = self.model.get_decoder()
        prefix = next(name for name, module in self.model.named_modules() if module is decoder)
        kinds = {name.rpartition(".")[2] for name, module in decoder.named_modules() if isinstance(module, nn.Linear)}
        return rf"{prefix}\..*\.({'|'.join(sorted(kinds))})"

    def tower_weights(self) -> list[Tensor]:
        language = set(self.model.get_decoder().parameters())
        return [weight for weight in self.model.model.parameters() if weight not in language]
