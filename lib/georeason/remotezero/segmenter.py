"""SAM 2: the mask that a box or a point stands for."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image
from scipy import ndimage
from torch import Tensor

from georeason.data.boxes import Box, centre, intersection, iou, scale, zoom
from georeason.data.masks import extent
from georeason.settings.remotezero import SegmenterConfig
from georeason.support.devices import default_device
from georeason.support.errors import InputError

PROMPTS_PER_PASS = 8
SNUG = 0.9  # of a box's sides: people draw a box a little outside the mask


class Segmenter:
    """Each call encodes its image once, as a square of `side` pixels. SAM 2 was trained at 1024."""

    def __init__(
        self, checkpoint: str, side: int = SegmenterConfig().segmenter_side, revision: str | None = None
    ) -> None:
        try:
            described = hf.PreTrainedConfig.get_config_dict(checkpoint, revision=revision)[0]
            if described.get("model_type") not in ("sam2", "sam2_video"):
                raise ValueError(f"Its model_type is {described.get('model_type')}.")
            # The published checkpoints are video models, of which this is the part for images.
            config = hf.Sam2Config.from_dict(described | {"model_type": "sam2"})
            config.prompt_encoder_config.image_size = side
            config.vision_config.backbone_feature_sizes = [[side // stride] * 2 for stride in (4, 8, 16)]
            device = default_device()
            self.model = hf.Sam2Model.from_pretrained(
                checkpoint, config=config, revision=revision, device_map=device, use_kernels=False
            ).eval()
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot load {checkpoint!r}. Give a SAM 2 model's Hub name or folder.\n{error}") from None
        self.side, self.images = side, hf.Sam2ImageProcessor(size={"height": side, "width": side})

    @torch.no_grad()
    def masks(self, image: Image.Image, boxes: Sequence[Box]) -> list[np.ndarray]:
        """A mask `[height, width]` for each box."""
        if not boxes:
            return []
        logits, _ = self._decode(self._encode(image), input_boxes=self._on_square(boxes, image))
        return [_above_zero(mask, image.height, image.width)[0] for mask in logits]

    @torch.no_grad()
    def fits(self, image: Image.Image, boxes: Sequence[Box]) -> list[float]:
        """How well each box outlines one whole object, from 0 to 1."""
        encoded, boxes = self._encode(image), self._on_square(boxes, image)
        framed, qualities = self._decode(encoded, input_boxes=boxes)
        points = [[point] for box in boxes for point in _middles_of_halves(box)]
        pointed, sureness = self._decode(encoded, input_points=points)
        surest = pointed[range(len(points)), sureness.argmax(1)].unflatten(0, (-1, 2))
        return [
            quality * math.prod(self._overlaps(zoom(box, SNUG), masks))
            for box, masks, quality in zip(boxes, torch.cat([framed, surest], 1), qualities[:, 0].tolist(), strict=True)
        ]

    def _encode(self, image: Image.Image) -> list[Tensor]:
        pixels = self.images(image, return_tensors="pt")["pixel_values"]
        return self.model.get_image_embeddings(pixels.to(self.model.device))

    def _on_square(self, boxes: Sequence[Box], image: Image.Image) -> list[Box]:
        """A box that spills far over the edge is cut, to keep its numbers finite."""
        bounds = zoom((0, 0, *image.size), 3)
        return [scale(intersection(box, bounds), self.side / image.width, self.side / image.height) for box in boxes]

    def _decode(self, encoded: list[Tensor], **prompts: Any) -> tuple[Tensor, Tensor]:
        """Logits `[prompts, masks, side / 4, side / 4]` and qualities. A box has one mask, and a point three."""
        [(kind, values)] = prompts.items()
        batches = torch.tensor([values], dtype=torch.float32, device=self.model.device).split(PROMPTS_PER_PASS, 1)
        options = {"image_embeddings": encoded, "multimask_output": kind == "input_points"}
        outputs = [self.model(**options, **{kind: batch}) for batch in batches]
        return torch.cat([o.pred_masks[0] for o in outputs]), torch.cat([o.iou_scores[0] for o in outputs])

    def _overlaps(self, box: Box, logits: Tensor) -> Iterator[float]:
        """The IoU of the box with the extent of each mask's largest connected part."""
        for mask in _above_zero(logits, self.side // 2, self.side // 2):
            parts, _ = ndimage.label(mask)
            largest = extent(parts == 1 + np.bincount(parts.ravel(), minlength=2)[1:].argmax())
            yield iou(box, scale(largest, 2, 2)) if largest else 0.0


def _middles_of_halves(box: Box) -> list[tuple[float, float]]:
    """Along its longer side. In a box around two neighbours, each point finds one of them alone."""
    (x, y), width, height = centre(box), box[2] - box[0], box[3] - box[1]
    return [(x + part * width, y) if width > height else (x, y + part * height) for part in (-0.25, 0.25)]


def _above_zero(logits: Tensor, height: int, width: int) -> np.ndarray:
    return (F.interpolate(logits[None].float(), (height, width), mode="bilinear")[0] > 0).cpu().numpy()
