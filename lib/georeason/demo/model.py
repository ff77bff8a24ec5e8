"""The demo model's vocabulary, shape and starting weights."""

import math

import torch
from torch import Tensor

from georeason.backbones import Backbone, Frame, wrap
from georeason.backbones.tiny import random_model
from georeason.data.expressions import REGIONS, WORDINGS
from georeason.data.relations import EXTREMES
from georeason.data.scenes import LOOKS, SIDE
from georeason.demo.skills import PHRASES
from georeason.policy import INSTRUCTION

BINS = 32
FRAME = Frame(extent=BINS - 1)
WIDTH, LAYERS, PATCH = 96, 4, 16
IMAGE_TOKENS = (SIDE // PATCH) ** 2
# One token per coordinate, with its punctuation: a box is four tokens.
COORDINATES = [[form.format(value) for value in range(BINS)] for form in ("[({}", ",{})", ",({}", ",{})]")]


def pieces() -> list[str]:
    words = [
        *(f"{space}{kind}" for kind in LOOKS for space in ("", " ")),
        *(f" {phrase}" for phrases in (*WORDINGS.values(), *REGIONS, EXTREMES) for phrase in phrases),
        *("the", " the", " a", " an", " two", " and", "s", ", so", "?"),
    ]
    tags = ["<think>", "</think><answer>subject: ", ", object: ", "</answer>"]
    instruction = INSTRUCTION.replace("{frame}", str(FRAME))
    return [*(piece for corner in COORDINATES for piece in corner), *words, *PHRASES, *tags, instruction]


def untrained(family: str = "qwen3_vl") -> Backbone:
    """A tiny random model of any family with the demo's vocabulary, for the smoke profile."""
    return wrap(*random_model(family, pieces()), IMAGE_TOKENS, FRAME)


def coordinate_tokens(backbone: Backbone) -> Tensor:
    """Token ids `[4, BINS]` of x1, y1, x2 and y2."""
    return torch.tensor([backbone.tokenizer.convert_tokens_to_ids(corner) for corner in COORDINATES])


def _waves(values: Tensor) -> Tensor:
    """A smooth code `[values, 12]` for positions from 0 to 1."""
    angles = values[:, None] * math.pi * torch.tensor([0.5, 1, 2, 3, 4, 6])
    return torch.cat([angles.sin(), angles.cos()], dim=1)


@torch.no_grad()
def newborn() -> Backbone:
    """The model before pre-training.

    Patch positions, and the embeddings and output rows of coordinates, start as smooth functions
    of their value. From noise, the model would spend most of its training learning that 7 is near 8.
    """
    text = {
        "hidden_size": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "initializer_range": 0.06,
    }
    vision = {
        "depth": 0,
        "hidden_size": WIDTH,
        "patch_size": PATCH,
        "spatial_merge_size": 1,
        "temporal_patch_size": 1,
        "num_position_embeddings": IMAGE_TOKENS,
        "deepstack_visual_indexes": [],
    }
    backbone = wrap(*random_model("qwen3_vl", pieces(), text, vision), IMAGE_TOKENS, FRAME)
    tower, embeddings = backbone.model.model.visual, backbone.model.get_input_embeddings().weight
    for linear in (tower.merger.linear_fc1, tower.merger.linear_fc2):
        torch.nn.init.orthogonal_(linear.weight)
    embeddings.normal_(std=0.5)

    axes = torch.randn(2, 12, WIDTH) / math.sqrt(6)
    across = SIDE // PATCH
    patches = _waves((torch.arange(across) + 0.5) / across) @ axes  # [2, across, width]
    tower.pos_embed.weight.copy_((patches[0][None] + patches[1][:, None]).flatten(0, 1) * 0.5)
    for corner, tokens in enumerate(coordinate_tokens(backbone)):
        code = _waves(torch.linspace(0, 1, BINS)) @ axes[corner % 2]
        embeddings[tokens] = embeddings[tokens[0]] + 0.5 * code
        backbone.head.weight[tokens] = backbone.head.weight[tokens[0]] + 0.06 * code
    return backbone
