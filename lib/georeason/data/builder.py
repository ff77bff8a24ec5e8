"""Multi-entity examples from detection labels alone."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

from georeason.answers import Entity
from georeason.data.absent import lacking, with_absent
from georeason.data.chips import Chip, random_chip
from georeason.data.examples import Example
from georeason.data.expressions import choose, expression, reasoning
from georeason.data.images import Scene, image_size, open_scene
from georeason.data.labels import Label, LabelledImage
from georeason.data.relations import Fact, facts
from georeason.data.splits import Split, pictures, split_pictures
from georeason.files import digest, file_digest, replacing
from georeason.progress import track

REASONING_SHARE = 0.2
QUESTIONS_PER_IMAGE = 2
TRIES_PER_CHIP = 20


def describe(
    chosen: Sequence[Fact], image: LabelledImage, split: Split, rng: random.Random, source: str | None = None
) -> Iterator[Example]:
    size = image_size(image.path)
    for number, fact in enumerate(chosen):
        subject: Entity = {"role": "subject", "box": fact.subject.box}
        yield Example(
            id=f"{image.path.stem}-{number}",
            image=image.path,
            split=split,
            query=expression(fact, image.labels, rng),
            entities=[subject, *(Entity(role="object", box=label.box) for label in fact.objects)],
            think=reasoning(fact, size),
            relation=fact.relation,
            source=source,
        )


def keep_reasoning(examples: Sequence[Example], count: int) -> list[Example]:
    """Leave the reasoning on `count` training examples, the SFT set, and on no others."""
    train = [example.id for example in examples if example.split == "train"]
    kept = set(random.Random(0).sample(train, min(count, len(train))))
    return [e if e.id in kept else e.model_copy(update={"think": None}) for e in examples]


def split_images(images: Sequence[LabelledImage]) -> dict[Path, Split]:
    """The split of each image with two objects or more. All methods share it, so they can share models."""
    return split_pictures(pictures(image.path for image in images if len(image.labels) > 1))


def by_split(images: Sequence[LabelledImage]) -> dict[Split, list[LabelledImage]]:
    splits = split_images(images)
    return {split: [image for image in images if splits.get(image.path) == split] for split in get_args(Split)}


def save_chip(chip: Chip, source: Path, pixels: Scene, folder: Path) -> Path:
    """Named by content, so another build in this folder never changes an existing file's pixels."""
    path = folder / f"{source.stem}-{digest(file_digest(source), chip)[:8]}.jpg"
    with replacing(path) as scratch:
        chip.cut(pixels).save(scratch, quality=95)
    return path


def build_examples(
    images: Sequence[LabelledImage],
    folder: Path,
    chips: int = 0,
    held_out_chips: int = 0,
    reasoning_share: float = REASONING_SHARE,
    absent_share: float = 0,
) -> list[Example]:
    """Ask about each whole image or, with `chips`, about up to that many chips of it, saved in `folder`.

    `held_out_chips` sets another number for validation and test images.
    """
    examples = [
        example.model_copy(update={"id": view.prefix + example.id})
        for view in views(images, folder, chips, held_out_chips, absent_share)
        for example in view.examples
    ]
    return keep_reasoning(examples, round(reasoning_share * sum(e.split == "train" for e in examples)))


class Described(NamedTuple):
    image: LabelledImage  # a whole image, or a chip
    split: Split
    source: str
    prefix: str  # keeps ids apart where two images have one name: train/1.jpg, val/1.jpg
    examples: list[Example]


def views(
    images: Sequence[LabelledImage], folder: Path, chips: int, held_out_chips: int, absent_share: float = 0
) -> Iterator[Described]:
    classes = {label.category for image in images for label in image.labels}
    splits = split_images(images)
    images = [image for image in images if image.path in splits]
    stems = Counter(image.path.stem for image in images)
    for number, image in enumerate(track(images, "Writing examples")):
        split, prefix = splits[image.path], f"{number}-" if stems[image.path.stem] > 1 else ""
        rng, source = random.Random(image.path.stem), prefix + image.path.name
        count = chips if split == "train" else held_out_chips or chips
        for view in _chips(image, split, count, folder, rng) if chips else [image]:
            chosen = choose(facts(view.labels), QUESTIONS_PER_IMAGE, rng)
            own, lacks = describe(chosen, view, split, rng, source), lacking(classes, image.labels)
            yield Described(
                view, split, source, prefix, list(with_absent(own, chosen, view.labels, lacks, absent_share))
            )


def _chips(image: LabelledImage, split: Split, count: int, folder: Path, rng: random.Random) -> Iterator[LabelledImage]:
    """Training chips are turned and mirrored. Held-out ones are upright, each around other objects."""
    with open_scene(image.path) as pixels:
        seen: set[object] = set()
        for _ in range(TRIES_PER_CHIP * count):
            chip = random_chip(image.labels, pixels.size, rng, turned=split == "train")
            shown: list[Label] = chip.labels(image.labels)
            whole = tuple(any(part.whole for part in chip.labels([label])) for label in image.labels)
            if (whole, chip.turn) in seen or not facts(shown):
                continue
            seen.add((whole, chip.turn))
            yield LabelledImage(save_chip(chip, image.path, pixels, folder), shown)
            if len(seen) == count:
                return
