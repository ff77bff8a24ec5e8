"""Wrong boxes to set against a true one, to see which of the two a reward prefers."""

import random
from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from georeason.data.boxes import Box, area, gap, hull, intersection, zoom
from georeason.data.images import image_size
from georeason.data.labels import Label, LabelledImage

PERTURBATIONS = ("oversized", "undersized", "shifted", "merged", "empty", "other_class")


class ImageBox(NamedTuple):
    image: Path
    box: Box


class PerturbedObject(NamedTuple):
    category: str
    true: ImageBox
    perturbations: dict[str, ImageBox]

    @property
    def boxes(self) -> dict[str, ImageBox]:
        return {"true": self.true} | self.perturbations


def perturbed_objects(images: Sequence[LabelledImage], count: int) -> list[PerturbedObject]:
    """Up to `count` objects, from each image in turn. `other_class` is another of them: most images hold one class."""
    rng, found = random.Random(0), list[PerturbedObject]()
    shuffled = (
        [(image, label) for label in rng.sample(image.labels, len(image.labels))]
        for image in rng.sample(images, len(images))
    )
    for image, label in islice(filter(None, chain(*zip_longest(*shuffled))), count):
        perturbations = {name: ImageBox(image.path, box) for name, box in _wrong_boxes(label, image, rng)}
        found.append(PerturbedObject(label.category, ImageBox(image.path, label.box), perturbations))
    for target in found:
        if others := [other.true for other in found if other.category != target.category]:
            target.perturbations["other_class"] = rng.choice(others)
    return found


def _wrong_boxes(label: Label, image: LabelledImage, rng: random.Random) -> Iterator[tuple[str, Box]]:
    (x1, y1, x2, y2), size = label.box, image_size(image.path)
    yield "oversized", intersection(zoom(label.box, 3), (0, 0, *size))
    yield "undersized", zoom(label.box, 0.5)
    half = (x2 - x1) / 2
    shift = rng.choice([move for move in (-half, half) if x1 + move >= 0 and x2 + move <= size[0]] or [half])
    yield "shifted", (x1 + shift, y1, x2 + shift, y2)
    if others := [other.box for other in image.labels if hull(other.box, label.box) != label.box]:
        yield "merged", hull(label.box, min(others, key=lambda other: gap(other, label.box)))
    for _ in range(100):
        x, y = rng.uniform(0, size[0] - (x2 - x1)), rng.uniform(0, size[1] - (y2 - y1))
        ground = (x, y, x + x2 - x1, y + y2 - y1)
        if not any(area(intersection(ground, other.box)) for other in image.labels):
            yield "empty", ground
            return
