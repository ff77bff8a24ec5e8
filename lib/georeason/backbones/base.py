"""What the engine asks of a vision-language model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from georeason.backbones.frames import Frame
from georeason.data.answers import TAGS
from georeason.data.boxes import Box

# A run stores this, and is always asked as it was trained. Version 1 is the bare chat template. Version 2 adds the
# makers' system message and `tag_spellings`, and spaces LLaVA's prompts as its makers do.
PROMPT_VERSION = 2
NO_FEATURES = torch.empty(0, 0, 0)
PROJECTORS = ("merger", "projector", "connector")  # how the families name the tower's last part
_QUERY = "\0"  # marks the query's place while the chat template renders


@dataclass(frozen=True, eq=False)
class View:
    """An image as the language model sees it."""

    tokens: Tensor  # [length]: the placeholders, and any markers around them
    positions: Tensor  # [axes, length], counted from the first of those tokens
    features: Tensor  # [layers, placeholders, width]: the input embeddings, then any added at later layers
    size: tuple[int, int]  # of the original image
    resized: tuple[int, int]
    # While the tower trains, its inputs for each image take the place of `features`, which would go stale.
    pixels: tuple[Any, ...] = ()

    def after(self, earlier: "View", between: Sequence[int]) -> "View":
        """Another image, some text, and then this one, as one view. Boxes are still in this one."""
        text = earlier.positions.max() + 1 + torch.arange(len(between)).expand(len(self.positions), -1)
        first = earlier.positions.max() + 1 + len(between)
        return replace(
            self,
            tokens=torch.cat([earlier.tokens, torch.tensor(between, dtype=torch.long), self.tokens]),
            positions=torch.cat([earlier.positions, text, first + self.positions], dim=1),
            features=torch.cat([earlier.features, self.features], dim=1),
            pixels=earlier.pixels + self.pixels,
        )


class Backbone(ABC):
    """An unmodified transformers model, its processor, and its box frame. The base weights are frozen."""

    native_frame: Frame
    media_tokens: tuple[str, ...]
    # Asks for a box in the way that the family was taught. Empty if it has learnt no frame.
    pointing_request = "Please provide the bounding box coordinate of the region this sentence describes: {}."
    system_message = ""  # the makers' own, where their code adds one that the chat template does not
    template_options: Mapping[str, Any] = {}
    image_margin = ""  # text that the processor puts on each side of an image
    causal_images = True  # or else each token of an image sees all of that image

    def __init__(
        self,
        model: Any,
        processor: Any,
        image_tokens: int,
        frame: Frame | None = None,
        prompt_version: int = PROMPT_VERSION,
    ) -> None:
        self.model, self.processor, self.tokenizer = model, processor, processor.tokenizer
        self.prompt_version = prompt_version
        self.model.requires_grad_(False).eval()
        self.image_tokens, self.frame = self.limit_image(image_tokens), frame or self.native_frame

    @abstractmethod
    def limit_image(self, tokens: int) -> int:
        """Make the processor scale images down to this many tokens, or to the family's least. Return its limit."""

    def encode(self, inputs: Any) -> Sequence[Tensor]:
        """Run the vision tower on the processor's output. The last two axes of a result are placeholders and width."""
        return self.model.model.get_image_features(inputs["pixel_values"], return_dict=True).pooler_output

    def process(self, images: Sequence[Image.Image], text: Sequence[str]) -> Any:
        """The model's ordinary inputs, for one image in each text."""
        inputs = self.processor(
            text=text, images=[[image] for image in images], padding=True, add_special_tokens=False, return_tensors="pt"
        )
        return inputs.to(self.device, self.head.weight.dtype)

    def see(self, images: Sequence[Image.Image]) -> list[View]:
        inputs, views = self._prepare(images)
        return [replace(view, features=found) for view, found in zip(views, self.features(inputs), strict=True)]

    def unseen(self, image: Image.Image) -> View:
        """A view with `pixels`: the tower has not run."""
        inputs, [view] = self._prepare([image])
        return replace(view, pixels=(inputs,))

    def features(self, inputs: Any) -> list[Tensor]:
        """Each image's, as a `View` holds them."""
        return [found.reshape(-1, *found.shape[-2:]) for found in self.encode(inputs)]

    def _prepare(self, images: Sequence[Image.Image]) -> tuple[Any, list[View]]:
        inputs = self.process(images, [self.processor.image_token] * len(images))
        rows = zip(inputs["input_ids"].cpu(), inputs["attention_mask"].cpu(), strict=True)
        return inputs, self.views(inputs, [ids[mask.bool()] for ids, mask in rows], [image.size for image in images])

    def views(self, inputs: Any, tokens: list[Tensor], sizes: list[tuple[int, int]]) -> list[View]:
        """Still without features."""
        height, width = inputs["pixel_values"].shape[-2:]
        return [
            View(ids, torch.arange(len(ids))[None], NO_FEATURES, size, (width, height))
            for ids, size in zip(tokens, sizes, strict=True)
        ]

    def canvas(self, size: tuple[int, int]) -> Box:
        """What the box frame spans, in pixels of the original image."""
        return 0, 0, *size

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

    def conversation(self, instruction: str, query: str, images: int = 1) -> list[dict[str, Any]]:
        """The instruction comes before the image, so that all images of a batch share it."""
        before, after = ({"type": "text", "text": self._respell(text)} for text in (instruction, query))
        parts = [before] if instruction or self.prompt_version == 1 else []  # LLaVA's templates pad even an empty one
        user = {"role": "user", "content": [*parts, *({"type": "image"} for _ in range(images)), after]}
        system = {"role": "system", "content": [{"type": "text", "text": self.system_message}]}
        return [system, user] if self.system_message and self.prompt_version > 1 else [user]

    def prompt(self, instruction: str, query: str, images: int = 1) -> str:
        messages = self.conversation(instruction, query, images)
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True, **self.template_options)
        # LLaVA-1.5's template leaves the first token to its tokenizer, and so the space that follows it.
        first = "".join(self.tokenizer.convert_ids_to_tokens(self.tokenizer.encode("")))
        space = " " if self._adds_leading_space and self.prompt_version > 1 else ""
        return text if text.startswith(first) else first + space + text

    def template(self, instruction: str) -> tuple[list[int], str, str]:
        """The chat prompt's tokens before the image, and its text between image and query and after the query."""
        before, _, rest = self.prompt(instruction, _QUERY).rpartition(self.processor.image_token)
        between, after = rest.split(_QUERY)
        margin = self.image_margin
        return self.tokenizer.encode(before + margin, add_special_tokens=False), margin + between, after

    @cached_property
    def between_images(self) -> list[int]:
        """The chat prompt's tokens from one image to the next."""
        image, margin = self.processor.image_token, self.image_margin
        return self._tokens(image + margin + self.prompt("", "", images=2).split(image)[1] + margin + image)[1:-1]

    def encode_around(self, before: str, text: str, after: str) -> list[int]:
        """Tokens of a user's text inside our own. They are encoded as one, since words merge across the seams."""
        if not self.spells_control(text):
            return self._tokens(before + text + after)
        middle = self._tokens(text, continues=bool(before), as_text=True)
        return self._tokens(before) + middle + self._tokens(after, continues=True)

    def spells_control(self, text: str) -> bool:
        return any(token in text for token in self._control_tokens)

    def after_image(self, before: str, text: str, after: str) -> list[int]:
        """The placeholder is encoded too, and dropped: some tokenizers put a space before text that follows nothing."""
        return self.encode_around(self.processor.image_token + before, text, after)[1:]

    def encode_text(self, text: str) -> list[int]:
        """Tokens of a user's text. The spelling of a control token in it stays plain text."""
        return self._tokens(text, as_text=True)

    def encode_reply(self, text: str, continues: bool = False) -> list[int]:
        """Tokens of a reply, or of a later part of one. Its tags may be control tokens; any other stays plain text."""
        as_text = any(token in text for token in self._control_tokens if token not in TAGS)
        return self._tokens(text, continues, as_text)

    def ended(self, tokens: Sequence[int]) -> list[int]:
        """A reply's tokens with the one that ends the turn, unless they end it already, as GLM's `</answer>` does."""
        return list(tokens) if tokens and tokens[-1] in self.stop_tokens else [*tokens, self.stop_tokens[0]]

    def decode(self, tokens: Sequence[int]) -> str:
        """A completion's text, without its end token. Tags are kept, even those that are special or end tokens."""
        if tokens and tokens[-1] in self.stop_tokens and self.tokenizer.convert_ids_to_tokens(tokens[-1]) not in TAGS:
            tokens = tokens[:-1]
        text = self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        for tag, spelling in self.tag_spellings.items():
            text = text.replace(spelling, tag)
        return text

    @cached_property
    def tag_spellings(self) -> dict[str, str]:
        """What the model reads and writes in place of a tag that it cannot use. Only its tokens show the difference."""
        return {}

    def _respell(self, text: str) -> str:
        for tag, spelling in self.tag_spellings.items():
            text = text.replace(tag, spelling)
        return text

    def _tokens(self, text: str, continues: bool = False, as_text: bool = False) -> list[int]:
        if continues and self._adds_leading_space:  # a byte that merges with nothing takes the space, and is dropped
            return self._tokens("\0" + text, as_text=as_text)[len(self._tokens("\0")) :]
        return self.tokenizer.encode(self._respell(text), add_special_tokens=False, split_special_tokens=as_text)

    @cached_property
    def _adds_leading_space(self) -> bool:
        """SentencePiece tokenizers, such as LLaVA-1.5's, begin every text with a space."""
        return self.tokenizer.tokenize("\0")[:1] == ["▁"]

    @cached_property
    def _control_tokens(self) -> list[str]:
        """Less those that are part of a request's wording, such as InternVL's `<ref>`."""
        special = (token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)
        return [token for token in special if token not in self.pointing_request]

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The first one ends an assistant's turn."""
        listed = self.model.generation_config.eos_token_id or []
        return list(dict.fromkeys([self.tokenizer.eos_token_id, *([listed] if isinstance(listed, int) else listed)]))

    @cached_property
    def masked_tokens(self) -> Tensor:
        """The media placeholders, which a completion must never hold. InternVL 2.5's head has no row for one."""
        added = self.tokenizer.get_added_vocab()
        ids = [added[token] for token in self.media_tokens if token in added]
        return torch.tensor([token for token in ids if token < self.head.out_features], device=self.device)

    @cached_property
    def windows(self) -> dict[int, int]:
        """For each layer whose attention slides: how many tokens it sees, the asking one included."""
        return {}

    @property
    def recurrent_layers(self) -> list[nn.Module]:
        """The layers of linear attention."""
        return []

    @property
    def plain_attention(self) -> bool:
        """Whether every layer attends to all earlier tokens and to no others."""
        return self.causal_images and not self.windows and not self.recurrent_layers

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

    def tower_linears(self) -> list[str]:
        """The names of the linear layers between pixels and language model, the projector's among them."""
        language = {self.head, *self.model.get_decoder().modules()}
        return [
            name for name, layer in self.model.named_modules() if type(layer) is nn.Linear and layer not in language
        ]

    @property
    def tower_varies(self) -> bool:
        """Whether its weights train or have an adapter, so that an image's features are not always the same."""
        return any(weight.requires_grad or "lora_" in name for name, weight in self._tower().items())

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.processor.save_pretrained(folder)

    def tower_weights(self) -> list[Tensor]:
        return list(self._tower().values())

    def _tower(self) -> dict[str, Tensor]:
        model, decoder = self.model.model, self.model.get_decoder()
        weights = dict(model.named_parameters(recurse=False))
        for name, part in model.named_children():
            weights |= {} if part is decoder else dict(part.named_parameters(name))
        return weights
