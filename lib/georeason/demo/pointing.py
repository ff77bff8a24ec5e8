"""Training SmolVLM's vision tower to point, so that a CPU's few SFT steps are enough.

The tower's last layers describe the whole image and lose where things are, so they are cut off.
The last MLP that is kept, and a new connector, learn from the training boxes to write into each
image token the box that it lies in, in the code of the location tokens. SFT then only has to learn
which token to read.
"""

import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import get_cosine_schedule_with_warmup

from georeason.backbones import Backbone
from georeason.backbones.smolvlm import SmolVLM
from georeason.data.boxes import UNIT_SQUARE, remap, whole
from georeason.data.examples import Example, by_image
from georeason.data.images import image_size, open_image
from georeason.demo.locations import BINS, cell_centres, waves
from georeason.kernels.precision import tower_precision
from georeason.kernels.swapping import swapped
from georeason.support.errors import InputError
from georeason.support.progress import track
from georeason.train.muon import MuonAdamW

POOL, STOCK_POOL = 2, 4  # a token is this many patches across; SmolVLM's stock ones are coarser than most objects
MAX_IMAGES, MAX_WORDS = 2000, 48
UNITS = 256  # of the MLP's units, the number trained; the rest are silenced
CELLS_PER_STEP = 256
LOUDNESS = 15  # of an image token over a word's embedding, or the first language layer drowns it
SHARES = (0.4, 1.0, 0.7, 0.4)  # in that: being in a box, the box, the token's place, and the words


def cut_language_model(backbone: Backbone, name: str, layers: int | None) -> None:
    """Keep its first `layers`, or all. Any model but a small SmolVLM is refused."""
    if not (isinstance(backbone, SmolVLM) and backbone.model.config.scale_factor == STOCK_POOL):
        raise InputError(f"{name} is no small SmolVLM, and cannot be cut. Turn location_tokens off.")
    decoder = backbone.model.get_decoder()
    del decoder.layers[layers or len(decoder.layers) :]
    backbone.model.config.text_config.num_hidden_layers = len(decoder.layers)


def train_tower(
    backbone: Backbone, examples: Sequence[Example], codes: Tensor, layers: int, steps: int
) -> dict[Path, Tensor]:
    """Change the model in place. `codes` are those of `add_location_tokens`.

    Returns the new tower's features for the images that it has learnt from, which it need not read again.
    """
    model, groups = backbone.model, by_image(example for example in examples if example.entities)
    groups = random.Random(0).sample(groups, min(len(groups), MAX_IMAGES))
    tower = model.model.vision_model
    del tower.encoder.layers[layers:]
    model.config.vision_config.num_hidden_layers = len(tower.encoder.layers)
    model.config.scale_factor = model.model.connector.scale_factor = POOL

    cells = _cells(backbone, groups)  # [images, cells, patches, width]
    centres = cell_centres(round(cells.shape[1] ** 0.5))
    inside, boxes = map(torch.stack, zip(*(_nearest_boxes(group, centres) for group in groups), strict=True))
    words = _word_bags(groups)
    torch.manual_seed(0)
    reader = _Reader(cells[:50], [1, codes[:4, :, 0].numel(), codes[4:, :, 0].numel(), words.shape[1]])
    matrices, others = [reader.fc1.weight, reader.fc2.weight], [reader.fc1.bias, reader.fc2.bias, reader.out.weight]
    optimizer = MuonAdamW(matrices, others, muon_lr=0.02, adam_lr=0.002)
    schedule = get_cosine_schedule_with_warmup(optimizer, steps // 50, steps)
    # A small box has few cells, so each is drawn more often.
    odds = torch.where(inside > 0, 0.8 / (boxes[..., 2:] - boxes[..., :2]).prod(-1).sqrt(), 1.0)
    for drawn in track(odds.flatten().multinomial(steps * CELLS_PER_STEP, True).chunk(steps), "Training the tower"):
        image, cell = drawn // len(centres), drawn % len(centres)
        outputs = reader(cells[image, cell])
        _loss(outputs, inside[image, cell], boxes[image, cell], centres[cell], words[image]).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    _install(model, reader, codes, cells[:50].flatten(0, 1))
    return {group[0].image: _features(backbone, reader, each) for group, each in zip(groups, cells, strict=True)}


class _Reader(nn.Module):
    """The end of the tower and the connector, as they will be, with only the parts that are trained."""

    def __init__(self, sample: Tensor, parts: list[int]) -> None:
        super().__init__()
        width, self.parts = sample.shape[-1], parts
        self.spread, self.mean = torch.std_mean(F.layer_norm(sample, [width]).flatten(0, -2), dim=0)
        self.fc1, self.fc2 = nn.Linear(width, UNITS), nn.Linear(UNITS, width)
        self.out = nn.Linear(POOL**2 * width, sum(parts), bias=False)

    def forward(self, patches: Tensor) -> Sequence[Tensor]:
        standard = (F.layer_norm(patches, patches.shape[-1:]) - self.mean) / self.spread
        patches = patches + self.fc2(F.gelu(self.fc1(standard), approximate="tanh"))
        return self.out(F.layer_norm(patches, patches.shape[-1:]).flatten(-2)).split(self.parts, -1)


def _loss(outputs: Sequence[Tensor], inside: Tensor, boxes: Tensor, centres: Tensor, words: Tensor) -> Tensor:
    said_inside, said_box, said_place, said_words = outputs
    logits = said_box.unflatten(1, (4, -1)) @ waves(torch.linspace(0, 1, BINS)).T  # [cells, corners, bins]
    near_truth = (-((torch.arange(BINS) - boxes[..., None] * (BINS - 1)) ** 2) / 2).softmax(-1)
    box_loss = -(near_truth * logits.log_softmax(-1)).sum(-1).mean(1)
    return (
        3 * F.mse_loss(said_inside[:, 0], inside)
        + (inside * box_loss + 0.1 * (1 - inside) * said_box.square().mean(1)).mean()
        + F.mse_loss(said_place, waves(centres).flatten(1))
        + 5 * F.mse_loss(said_words, inside[:, None] * words)
    )


@torch.no_grad()
def _cells(backbone: Backbone, groups: Sequence[Sequence[Example]]) -> Tensor:
    """What enters the last MLP, with each token's patches together."""
    model, tower = backbone.model.model, backbone.model.config.vision_config
    across = backbone.processor.image_processor.max_image_size["longest_edge"] // (tower.patch_size * POOL)
    cells = torch.empty(len(groups), across**2, POOL**2, tower.hidden_size)
    empty = iter(cells)

    def keep(_: nn.Module, inputs: tuple[Tensor]) -> None:
        next(empty).flatten(1).copy_(model.connector.pixel_shuffle(inputs[0].contiguous(), POOL)[0])

    last = model.vision_model.encoder.layers[-1]
    with last.layer_norm2.register_forward_pre_hook(keep), swapped([(last, "mlp", nn.Identity())]):
        for group in track(groups, "Reading images"):
            inputs = backbone.process([open_image(group[0].image)], [backbone.processor.image_token])
            with tower_precision(backbone):
                model.vision_model(inputs["pixel_values"][0])
    return cells


@torch.no_grad()
def _features(backbone: Backbone, reader: _Reader, cells: Tensor) -> Tensor:
    """The rest of the tower for one image. The reader has the only units of the last MLP that are not silent."""
    tower, connector = backbone.model.model.vision_model, backbone.model.model.connector
    layer = tower.encoder.layers[-1]
    with tower_precision(backbone):
        cells = cells + reader.fc2(layer.mlp.activation_fn(reader.fc1(layer.layer_norm2(cells))))
        return connector.modality_projection(tower.post_layernorm(cells).flatten(1))[None].float()


def _nearest_boxes(group: Sequence[Example], centres: Tensor) -> tuple[Tensor, Tensor]:
    """For each cell: how far inside a box it lies, from 0 at the edge to 1 in the middle half, and that box."""
    image = whole(image_size(group[0].image))
    boxes = torch.tensor([remap(entity["box"], image, UNIT_SQUARE) for x in group for entity in x.entities])
    reach = (boxes[:, 2:] - boxes[:, :2]) / 2 + centres[0, 0] / 2
    distances, nearest = ((centres[:, None] - (boxes[:, :2] + boxes[:, 2:]) / 2) / reach).abs().amax(2).min(1)
    return (2 * (1 - distances)).clamp(0, 1), boxes[nearest]


def _word_bags(groups: Sequence[Sequence[Example]]) -> Tensor:
    """Which common words each image's queries use. Examples name no classes, and these stand in for them."""
    used = [sorted({word for example in group for word in example.query.lower().split()}) for group in groups]
    common = Counter(word for words in used for word in words).most_common(MAX_WORDS)
    bags = torch.tensor([[float(word in words) for word, _ in common] for words in used])
    return bags - bags.mean(0)


@torch.no_grad()
def _install(model: Any, reader: _Reader, codes: Tensor, sample: Tensor) -> None:
    tower, embeddings = model.model.vision_model, model.get_input_embeddings().weight
    layer, width = tower.encoder.layers[-1], embeddings.shape[1]
    for weight in layer.mlp.parameters():
        weight.zero_()
    layer.mlp.fc1.weight[:UNITS], layer.mlp.fc1.bias[:UNITS] = reader.fc1.weight, reader.fc1.bias
    layer.mlp.fc2.weight[:, :UNITS], layer.mlp.fc2.bias[:] = reader.fc2.weight, reader.fc2.bias
    layer.layer_norm2.weight[:], layer.layer_norm2.bias[:] = 1 / reader.spread, -reader.mean / reader.spread
    tower.post_layernorm.reset_parameters()

    directions = (
        torch.randn(1, width),
        *(part.flatten(0, 1) for part in codes.split(4)),
        torch.randn(reader.parts[3], width),
    )
    spellings = zip(SHARES, directions, reader(sample), strict=True)
    basis = torch.cat([share * rows / (said @ rows).square().mean().sqrt() for share, rows, said in spellings])
    connector = nn.Linear(reader.out.in_features, width, bias=False)
    connector.weight[:] = LOUDNESS * embeddings.std(0).mean().item() * basis.T @ reader.out.weight
    model.model.connector.modality_projection.proj = connector
