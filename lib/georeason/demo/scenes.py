"""Generated aerial scenes, in which only a relation tells look-alike objects apart."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from PIL import Image, ImageDraw

from georeason.data.boxes import Box, gap
from georeason.data.builders.absent import lacking, with_absent
from georeason.data.builders.examples import QUESTIONS_PER_IMAGE, describe, keep_reasoning
from georeason.data.builders.expressions import choose
from georeason.data.builders.relations import Fact, facts
from georeason.data.examples import Example
from georeason.data.images import save_image
from georeason.data.labels import Label, LabelledImage, Split
from georeason.data.splits import generated_scene

SIDE = 128
LOOK_ALIKES = (3, 4)
LANDMARK_KINDS = 2
CLEARANCE = 3  # pixels between any two objects
Colour = tuple[int, int, int]
GROUNDS: tuple[Colour, ...] = ((74, 92, 62), (104, 96, 74), (70, 84, 92), (88, 88, 84))


@dataclass(frozen=True)
class Sprite:
    """How one kind of object is drawn."""

    colour: Colour
    size: tuple[int, int]
    outline: tuple[float, ...] = ()  # x, y, x, y, ... in tenths of the box; none for an ellipse


_BLOCK = (0, 0, 10, 0, 10, 10, 0, 10)
_WINGS = (5, 0, 6.5, 3, 10, 5, 10, 7, 6.5, 6.5, 8, 10, 2, 10, 3.5, 6.5, 0, 7, 0, 5, 3.5, 3)
LOOKS = {
    "airplane": Sprite((244, 244, 250), (22, 22), _WINGS),
    "ship": Sprite((226, 58, 52), (26, 16), (0, 0, 7, 0, 10, 5, 7, 10, 0, 10)),
    "storage tank": Sprite((244, 214, 70), (19, 19)),
    "tennis court": Sprite((52, 104, 236), (17, 25), _BLOCK),
    "baseball diamond": Sprite((238, 140, 44), (23, 23), (5, 0, 10, 5, 5, 10, 0, 5)),
    "bridge": Sprite((14, 14, 20), (28, 16), (0, 0, 5, 2, 10, 0, 10, 10, 5, 8, 0, 10)),
    "pool": Sprite((70, 226, 226), (24, 18)),
    "stadium": Sprite((196, 84, 210), (22, 27)),
}


def random_scene(rng: random.Random, choices: Collection[str] = LOOKS) -> tuple[Image.Image, list[Label]]:
    """Three or four of one kind, and one or two each of two other kinds."""
    crowd, *landmarks = rng.sample(list(choices), 1 + LANDMARK_KINDS)
    kinds = [crowd] * rng.choice(LOOK_ALIKES) + [kind for kind in landmarks for _ in range(rng.randint(1, 2))]
    return draw_scene(kinds, rng)


def draw_scene(kinds: Sequence[str], rng: random.Random) -> tuple[Image.Image, list[Label]]:
    while len(labels := _arrange(kinds, rng)) < len(kinds):
        pass
    return draw_objects(draw_ground(rng), labels), labels


def draw_ground(rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), rng.choice(GROUNDS))
    draw = ImageDraw.Draw(image)
    for _ in range(3):  # fields
        x, y = rng.randrange(-30, SIDE), rng.randrange(-30, SIDE)
        draw.rectangle((x, y, x + rng.randint(30, 70), y + rng.randint(30, 70)), rng.choice(GROUNDS))
    return image


def draw_objects(image: Image.Image, labels: Sequence[Label]) -> Image.Image:
    draw = ImageDraw.Draw(image)
    for label in labels:
        sprite, (x1, y1, x2, y2) = LOOKS[label.category], label.box
        if sprite.outline:
            corners = zip(sprite.outline[::2], sprite.outline[1::2], strict=True)
            points = [(x1 + x * (x2 - 1 - x1) / 10, y1 + y * (y2 - 1 - y1) / 10) for x, y in corners]
            draw.polygon(points, sprite.colour)
        else:
            draw.ellipse((x1, y1, x2 - 1, y2 - 1), sprite.colour)
    return image


def _arrange(kinds: Sequence[str], rng: random.Random) -> list[Label]:
    """Places that keep the objects apart, or none if the scene has filled up."""
    labels: list[Label] = []
    for kind in kinds:
        zoom = rng.uniform(0.9, 1.1)
        width, height = (round(side * zoom) for side in LOOKS[kind].size)
        for _ in range(50):
            x, y = rng.randint(0, SIDE - width), rng.randint(0, SIDE - height)
            box: Box = (x, y, x + width, y + height)
            if all(gap(box, other.box) >= CLEARANCE for other in labels):
                labels.append(Label(kind, box))
                break
        else:
            return []
    return labels


def hard_facts(labels: Sequence[Label]) -> list[Fact]:
    """The facts whose subject has look-alikes, and whose objects are of other kinds."""
    kinds = [label.category for label in labels]
    return [
        fact
        for fact in facts(labels)
        if kinds.count(fact.subject.category) >= min(LOOK_ALIKES)
        and all(label.category != fact.subject.category for label in fact.objects)
    ]


def generate_examples(
    folder: Path, sizes: dict[Split, int], with_reasoning: int, absent_share: float = 0
) -> list[Example]:
    """Exactly `sizes` examples per split. Each scene has its own seed, so a larger set extends a smaller one."""
    examples: list[Example] = []
    for split, size in sizes.items():
        made: list[Example] = []
        for number in count():
            if len(made) >= size:
                break
            rng = random.Random(name := f"{split}-{number:05d}")
            image, labels = random_scene(rng)
            if chosen := choose(hard_facts(labels), QUESTIONS_PER_IMAGE, rng):
                path = save_image(image, folder / f"{name}.png", compress_level=1)
                described = describe(chosen, LabelledImage(path, labels), split, rng, source=generated_scene(name))
                made += with_absent(described, chosen, labels, lacking(LOOKS, labels), absent_share)
        examples += made[:size]
    return keep_reasoning(examples, with_reasoning)
