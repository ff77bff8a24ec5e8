"""Multi-entity examples from detection labels alone."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from georeason.answers import Entity
from georeason.data.chips import random_chip
from georeason.data.examples import Example
from georeason.data.expressions import choose, expression, reasoning
from georeason.data.images import image_size, open_image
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
    splits, examples = split_pictures(pictures(image.path for image in images)), list[Example]()
    stems = Counter(image.path.stem for image in images)
    for number, image in enumerate(track(images, "Writing examples")):
        split, prefix = splits[image.path], f"{number}-" if stems[image.path.stem] > 1 else ""  # train/1.jpg, val/1.jpg
        rng = random.Random(image.path.stem)
        count = chips if split == "train" else held_out_chips or chips
        for view in _chips(image, split, count, folder, rng) if chips else [image]:
            chosen = choose(facts(view.labels), QUESTIONS_PER_IMAGE, rng)
            described = describe(chosen, view, split, rng, source=prefix + image.path.name)
            examples += (example.model_copy(update={"id": prefix + example.id}) for example in described)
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
