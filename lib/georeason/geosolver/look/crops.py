"""A claimed box's crop, as a frozen image encoder sees it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image
from torch import Tensor

from georeason.data.boxes import Box, zoom
from georeason.data.images import open_image
from georeason.engine.policy import Policy
from georeason.support.batching import batches
from georeason.support.devices import default_device
from georeason.support.errors import InputError

CONTEXT = 1.7  # a crop's side over its box's: what lies just outside shows whether the box is tight
GRID = 6  # the most features that are kept along a side
CROPS_PER_PASS = 64
Encoder = Callable[[Sequence[Image.Image]], Tensor]  # to [crops, tokens, width]


def crop(image: Image.Image, box: Box, side: int) -> Image.Image:
    """Square, with the box always in the same place. What lies outside the image is black."""
    extent = zoom(box, CONTEXT)
    finer = min(4, math.ceil(max(extent[2] - extent[0], extent[3] - extent[1]) / side))  # against aliasing
    return image.transform((finer * side,) * 2, Image.Transform.EXTENT, extent, Image.Resampling.BILINEAR).reduce(finer)


@dataclass(frozen=True)
class Crops:
    encode: Encoder
    side: int

    def __call__(self, boxes: Sequence[tuple[Path | Image.Image, Box]]) -> tuple[Tensor, int]:
        """The features `[boxes, cells, width]` of one box or more, and the tokens that each took of the encoder."""
        opened, parts = lru_cache(maxsize=1)(open_image), []
        for batch in batches(boxes, CROPS_PER_PASS):
            crops = [crop(opened(image) if isinstance(image, Path) else image, box, self.side) for image, box in batch]
            tokens = self.encode(crops).float()
            across = math.isqrt(tokens.shape[1])
            grid = tokens[:, : across**2].mT.unflatten(2, (across, across))
            parts.append(F.adaptive_avg_pool2d(grid, min(across, GRID)).flatten(2).mT)
        return F.layer_norm(torch.cat(parts), tokens.shape[2:]).half(), tokens.shape[1]


def tower(policy: Policy) -> Encoder:
    """The policy's own, which must be frozen."""
    if policy.backbone.tower_varies:
        raise InputError("A second look needs a tower that does not train. Set look_encoder, or trains=language.")
    return lambda crops: torch.stack([view.features[0] for view in policy.vision.encode(crops)])


def pretrained(checkpoint: str, layers: int | None = None, revision: str | None = None) -> Encoder:
    """A vision transformer such as DINOv2, or the image half of SigLIP or CLIP; with `layers`, its first ones."""
    try:
        whole = hf.AutoModel.from_pretrained(checkpoint, revision=revision, device_map=default_device())
        images = hf.AutoImageProcessor.from_pretrained(checkpoint, revision=revision)
        model = getattr(whole, "vision_model", whole).eval()
        patch, depth = model.config.patch_size, model.config.num_hidden_layers
        blocks = next(part for part in model.modules() if isinstance(part, torch.nn.ModuleList) and len(part) == depth)
    except (OSError, ValueError, AttributeError, StopIteration) as error:
        raise InputError(
            f"Cannot load look_encoder={checkpoint!r}. Give a vision transformer, such as facebook/dinov2-small, or "
            f"leave it empty for the backbone's own tower.\n{error}"
        ) from None
    del blocks[layers or depth :]
    mean, spread = torch.tensor(images.image_mean), torch.tensor(images.image_std)

    @torch.no_grad()
    def encode(crops: Sequence[Image.Image]) -> Tensor:
        pixels = (
            ((torch.from_numpy(np.array(crops)) / 255 - mean) / spread)
            .permute(0, 3, 1, 2)
            .to(whole.device, whole.dtype)
        )
        tokens = model(pixel_values=pixels, interpolate_pos_encoding=True).last_hidden_state
        return tokens[:, -((crops[0].width // patch) ** 2) :].cpu()  # class tokens come first

    return encode
