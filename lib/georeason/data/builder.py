"""Multi-entity examples from detection labels alone."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from georeason.answers import Entity
from georeason.data.chips import random_chip
from georeason.data.examples import VALIDATION_SHARE, Example, Split
from georeason.data.expressions import choose, expression, reasoning
from georeason.data.images import image_size, open_image
from georeason.data.labels import Label, LabelledImage
from georeason.data.relations import Fact, facts
from georeason.files import digest, file_digest, replacing
from georeason.progress import track

TEST_SHARE = 0.2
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


def split_images(images: Sequence[LabelledImage]) -> list[Split]:
    """A split for each image, by content, so copies under other names stay together."""
    contents = [file_digest(image.path) for image in images]
    order = sorted(set(contents))  # sorting digests shuffles them
    test = max(1, round(TEST_SHARE * len(order)))
    held = test + max(1, round(VALIDATION_SHARE * (len(order) - test)))
    splits: dict[str, Split] = {
        content: "test" if rank < test else "val" if rank < held else "train" for rank, content in enumerate(order)
    }
    return [splits[content] for content in contents]


def build_examples(
    images: Sequence[LabelledImage],
    folder: Path,
    chips: int = 0,
    held_out_chips: int = 0,
    reasoning_share: float = REASONING_SHARE,
) -> list[Example]:
    """Ask about each whole image or, with `chips`, about up to that many chips of it, saved in `folder`.

    `held_out_chips` sets another number for validation and test images.
    """
    images = [image for image in images if len(image.labels) > 1]
    examples: list[Example] = []
    for image, split in track(list(zip(images, split_images(images), strict=True)), "Writing examples"):
        rng = random.Random(image.path.stem)
        count = chips if split == "train" else held_out_chips or chips
        for view in _chips(image, split, count, folder, rng) if chips else [image]:
            chosen = choose(facts(view.labels), QUESTIONS_PER_IMAGE, rng)
            examples += describe(chosen, view, split, rng, source=image.path.name)
    return keep_reasoning(examples, round(reasoning_share * sum(e.split == "train" for e in examples)))


def _chips(image: LabelledImage, split: Split, count: int, folder: Path, rng: random.Random) -> Iterator[LabelledImage]:
    """Training chips are turned and mirrored. Held-out ones are upright, each around other objects."""
    pixels, content = open_image(image.path), file_digest(image.path)
    seen: set[object] = set()
    for _ in range(TRIES_PER_CHIP * count):
        chip = random_chip(image.labels, pixels.size, rng, turned=split == "train")
        shown: list[Label] = chip.labels(image.labels)
        whole = tuple(any(part.whole for part in chip.labels([label])) for label in image.labels)
        if (whole, chip.turn) in seen or not facts(shown):
            continue
        seen.add((whole, chip.turn))
        # Named by content, so another build in this folder never changes an existing file's pixels.
        path = folder / f"{image.path.stem}-{digest(content, chip)[:8]}.jpg"
        with replacing(path) as scratch:
            chip.cut(pixels).save(scratch, quality=95)
        yield LabelledImage(path, shown)
        if len(seen) == count:
            return
