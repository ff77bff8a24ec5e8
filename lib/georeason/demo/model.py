"""The demo model's vocabulary, shape and starting weights."""

import math

import torch
from torch import Tensor

from georeason.backbones import Backbone, Frame, wrap
from georeason.backbones.tiny import random_model
from georeason.data.expressions import REGIONS, WORDINGS
from georeason.data.relations import EXTREMES
from georeason.data.scenes import GROUNDS, LOOKS, SIDE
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
    angles = values[:, None] * math.pi * torch.tensor([0.5, 1, 1.5, 2, 3, 5])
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
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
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
    embeddings.normal_(std=0.4)

    # The tower starts as a colour detector that is silent on bare ground, and the merger as nearly the identity.
    patch, images = tower.patch_embed.proj, backbone.processor.image_processor
    ground = (torch.tensor(GROUNDS).float().mean(0) / 255 - torch.tensor(images.image_mean)) / torch.tensor(
        images.image_std
    )
    patch.weight.mul_(0.1).add_(torch.randn(WIDTH, 3, 1, 1, 1) * 0.35 / PATCH**2)
    patch.bias.copy_(-patch.weight.sum((2, 3, 4)) @ ground)
    for linear in (tower.merger.linear_fc1, tower.merger.linear_fc2):
        torch.nn.init.eye_(linear.weight)
    tower.merger.linear_fc1.bias.fill_(1)
    tower.merger.linear_fc2.bias.fill_(-1)

    axes = torch.randn(2, 12, WIDTH) / math.sqrt(6)

    def grid(across: int) -> Tensor:
        x, y = _waves((torch.arange(across) + 0.5) / across) @ axes
        return (x[None] + y[:, None]).flatten(0, 1)

    def smooth(tokens: Tensor, code: Tensor) -> None:
        embeddings[tokens] = embeddings[tokens[0]] + 0.25 * code
        backbone.head.weight[tokens] = backbone.head.weight[tokens[0]] + 0.12 * code

    tower.pos_embed.weight.copy_(0.6 * grid(SIDE // PATCH))
    regions = backbone.tokenizer.convert_tokens_to_ids([f" {name}" for row in REGIONS for name in row])
    smooth(torch.tensor(regions), grid(len(REGIONS)))
    for corner, tokens in enumerate(coordinate_tokens(backbone)):
        smooth(tokens, _waves(torch.linspace(0, 1, BINS)) @ axes[corner % 2])
    for kind in LOOKS:
        first, later = backbone.tokenizer.convert_tokens_to_ids([kind, f" {kind}"])
        embeddings[first] = embeddings[later]
    # A layer starts as attention alone, which passes on what it reads.
    for layer in backbone.model.get_decoder().layers:
        attention = layer.self_attn
        attention.q_norm.weight.fill_(2)
        torch.nn.init.orthogonal_(attention.v_proj.weight)
        attention.o_proj.weight.copy_(0.5 * attention.v_proj.weight.T)
        layer.mlp.down_proj.weight.zero_()
    return backbone
