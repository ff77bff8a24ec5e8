"""The example and prediction records, and their JSON Lines files. docs/data.md gives the fields."""

import hashlib
import json
import math
import operator
import os
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from georeason.data.answers import TAGS, Entity, boxes_of
from georeason.data.boxes import area, intersection, is_valid
from georeason.data.images import image_digest, image_size
from georeason.data.labels import Split
from georeason.data.masks import Rle, fits
from georeason.data.rendering import choose_rendering, rendered_copy
from georeason.data.splits import VALIDATION_SHARE, compared_set, connected, leaks_between, scenes_of
from georeason.data.stretch import Rendering
from georeason.support.batching import grouped
from georeason.support.errors import InputError, explain
from georeason.support.files import numbered_lines, replacing
from georeason.support.progress import track

FORMAT = 1
MAX_QUERY = 20_000  # characters
Task = Literal["multi_entity", "grounding", "detection", "counting", "classification", "vqa", "captioning"]
POINTING = ("multi_entity", "grounding")  # the tasks whose answer is a subject's box
MAX_IMAGES = 16  # in one prompt
EarlierImages = Annotated[tuple[Path, ...], Field(max_length=MAX_IMAGES - 1, exclude_if=operator.not_)]
POOLED = "all"  # asks for every split together


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow", coerce_numbers_to_str=True)

    id: str
    entities: list[Entity]
    mask_rle: Rle | None = Field(default=None, exclude_if=operator.not_)  # the subject's
    georeason_format: int = Field(default=FORMAT, exclude=True)  # a later one will be written on each line

    @field_validator("georeason_format")
    @classmethod
    def _is_known(cls, number: int) -> int:
        if number > FORMAT:
            raise ValueError("it was written by a later georeason, so upgrade to open it")
        return number


class Example(Record):
    """A query about an image, and its answer in pixels of that image. No entities means no target.

    A `grounding` example has a subject alone, and no entities means that it is not labelled.
    """

    image: Path
    # Shown before `image`, in this order. Boxes are always in `image`.
    earlier_images: EarlierImages = ()
    task: Task = "multi_entity"
    split: Split
    query: str = Field(pattern=r"\S", max_length=MAX_QUERY)
    think: str | None = None
    relation: str | None = None
    source: str | None = None  # the scene that the image is part of
    # A published split is kept as it is, even if it shares images.
    official_split: bool = Field(default=False, exclude_if=operator.not_)
    # The data set's bands, nodata and stretch, if it has rasters that need them.
    rendering: Rendering = Field(default_factory=dict, exclude_if=operator.not_)

    @property
    def scene(self) -> str:
        """Examples of one scene are not independent: they share a split, and are resampled together."""
        return self.source or str(self.image)

    @property
    def all_images(self) -> tuple[Path, ...]:
        return *self.earlier_images, self.image

    def with_images(self, replace: Callable[[Path], Path]) -> Self:
        *earlier, image = images = tuple(map(replace, self.all_images))
        changes = {"image": image} | ({"earlier_images": tuple(earlier)} if earlier else {})
        return self if images == self.all_images else self.model_copy(update=changes)

    @property
    def unlabelled(self) -> bool:
        return self.task != "multi_entity" and not self.entities

    @property
    def has_no_target(self) -> bool:
        return self.task == "multi_entity" and not self.entities

    @model_validator(mode="before")
    @classmethod
    def _allow_unlabelled(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and "entities" not in fields:
            if fields.get("task", "multi_entity") == "multi_entity":
                raise ValueError('entities is missing. Add it or, for a query with no boxes, add "task": "grounding"')
            return fields | {"entities": []}
        return fields

    @model_validator(mode="after")
    def _check_answer(self) -> Self:
        for entity in self.entities:
            if not is_valid(entity["box"]):
                raise ValueError(f"box {list(entity['box'])} must be [x1, y1, x2, y2] with x1 < x2, y1 < y2")
        if self.entities and len(boxes_of(self.entities, "subject")) != 1:
            raise ValueError("entities must hold exactly one subject, or be empty for no target")
        if any(tag in (self.think or "") for tag in TAGS):
            raise ValueError("think must hold the reasoning alone, without <think> or <answer> tags")
        return self


class Prediction(Record):
    completion: str = ""


R = TypeVar("R", bound=BaseModel)
E = TypeVar("E", bound=Example)


def read_lines(path: Path, kind: type[R]) -> list[R]:
    """JSON Lines, whose ids differ."""
    return list(_records(path, kind))


def _records(path: Path, kind: type[R]) -> Iterator[R]:
    unread, lines = numbered_lines(path)[::-1], dict[str, int]()
    while unread:  # each line is let go as it is parsed, so a large file is never in memory twice
        number, line = unread.pop()
        try:
            record = kind.model_validate_json(line)
        except ValidationError as error:
            fix = f"Each line must be one {kind.__name__.lower()} as a JSON object (docs/data.md)."
            raise InputError(f"{path}, line {number}: {explain(error)}. {fix}") from None
        if (name := getattr(record, "id", "")) and lines.setdefault(name, number) != number:
            raise InputError(f"{path}, line {number}: id {name!r} repeats line {lines[name]}. Rename one.")
        yield record


def read_predictions(path: Path) -> list[Prediction]:
    return read_lines(path, Prediction)


def read_examples(path: Path | str) -> list[Example]:
    """From a JSON Lines file. Problems keep their further fields."""
    return read_as_examples(Path(path).expanduser(), Example)


def read_as_examples(path: Path, kind: type[E]) -> list[E]:
    """The examples of a file, with absolute image paths."""
    folder = path.resolve().parent

    @cache
    def located(image: Path) -> Path:
        as_written = Path(os.path.normpath(folder / image))
        from_windows = "\\" in str(image) and not as_written.exists()
        return located(Path(str(image).replace("\\", "/"))) if from_windows else as_written

    examples = [e.with_images(located) for e in _records(path, kind)]
    if not examples:
        raise InputError(f"{path} holds no examples. Write one JSON object per line (docs/data.md).")
    return examples


def write_records(path: Path, records: Iterable[Record]) -> None:
    """Images under the file's folder are stored relative to it, so the folder can move."""
    folder = path.resolve().parent

    @cache
    def stored(image: Path) -> Path:
        return real.relative_to(folder) if (real := image.resolve()).is_relative_to(folder) else real

    with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        for record in records:
            if isinstance(record, Example):
                record = record.with_images(stored)
            file.write(record.model_dump_json() + "\n")


def listed(examples: Iterable[Example] | Path | str) -> tuple[Path, list[Example]]:
    """From a file or from memory, with what messages should call them."""
    if isinstance(examples, Path | str):
        return Path(examples), read_examples(examples)
    given = list(examples)
    if not given or not all(isinstance(example, Example) for example in given):
        raise InputError("Give an examples file, or a list of one `Example` or more, as `read_examples` returns.")
    name, count = Counter(example.id for example in given).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} of the examples have the id {name!r}. Give each its own.")
    return Path("The list"), [example.with_images(Path.absolute) for example in given]


def images_of(examples: Iterable[Example]) -> list[Path]:
    """Each once, the earlier ones too."""
    return list(dict.fromkeys(image for example in examples for image in example.all_images))


def check_images(examples: Sequence[Example], origin: Path) -> None:
    """Stop unless every image opens, holds its boxes, and shows ground of one split only or of official ones."""
    sizes: dict[Path, tuple[int, int]] = {}
    for example in examples:
        place, image = f"{origin}, example {example.id!r}", example.image
        for new in (path for path in example.all_images if path not in sizes):
            if not new.is_file():
                raise InputError(f"{place}: {new} is missing. Give a path absolute or relative to the file.")
            sizes[new] = image_size(new)
        for box in (entity["box"] for entity in example.entities):
            if area(intersection(box, (0, 0, *sizes[image]))) < area(box) / 2:
                raise InputError(f"{place}: box {list(box)} lies outside the {sizes[image]} image. Give pixels.")
            if max(box) <= 1 < min(sizes[image]):
                raise InputError(f"{place}: box {list(box)} runs from 0 to 1. Multiply by the image's size.")
        if example.mask_rle and example.split == "test" and not fits(example.mask_rle, sizes[image]):
            raise InputError(f"{place}: mask_rle must be a COCO run-length code of size {[*sizes[image][::-1]]}.")
    if len({example.split for example in examples}) > 1 and not all(e.official_split for e in examples):
        _check_splits(examples, origin)


def _check_splits(examples: Sequence[Example], origin: Path) -> None:
    def refusal(example: Example, other: Example, what: str) -> InputError:
        return InputError(
            f"{origin}, example {example.id!r} ({example.split}) shows the same {what} as {other.id!r} "
            f"({other.split}), which would leak answers. "
            'Put both in one split, or add "official_split": true to a published one.'
        )

    contents, first = _contents(examples), dict[str, Example]()
    for example in examples:
        for key in (*map(contents.__getitem__, example.all_images), example.scene):
            other = first.setdefault(key, example)
            if other.split != example.split and not (other.official_split and example.official_split):
                raise refusal(example, other, "image")
    if _uncompared(examples):
        shown = {image: example for example in examples for image in example.all_images}
        for leak in leaks_between({image: example.split for image, example in shown.items()}):
            if _uncompared(pair := [shown[image] for image in leak]):
                raise refusal(pair[0], pair[1], "ground, in a copy or an overlapping tile,")


def _uncompared(examples: Sequence[Example]) -> bool:
    """Whether their pixels must be compared: they are not all official, nor all from one split that we made."""
    marks = {"official" if example.official_split else compared_set(example.source) for example in examples}
    return len(marks) > 1 or None in marks


def overlap(examples: Sequence[Example]) -> str:
    """Says how many images the official splits share, if they do."""
    images = by_image(example for example in examples if example.official_split)
    shared = sum(len({example.split for example in group}) > 1 for group in images)
    return f"The official splits share {shared:,} of their {len(images):,} images, and are kept so." if shared else ""


def with_validation(examples: Sequence[E]) -> list[E]:
    """Hold out a share of the training scenes, unless the examples have a validation split already."""
    if any(example.split == "val" for example in examples):
        return list(examples)
    train = [example for example in examples if example.split == "train"]
    # All the images are compared, as `check_images` compares them, so that it finds nothing more.
    ground = scenes_of(images_of(examples)) if _uncompared(train) else _contents(train)
    # An example ties its source to its image's ground, and all that is tied together is one scene.
    named = {e.id: e.source or ground[e.image] for e in train}
    scenes = connected((named[e.id], ground[image]) for e in train for image in e.all_images)
    first_names = {scenes[name]: name for name in sorted(set(named.values()), reverse=True)}
    distinct = sorted(first_names.values())
    count = math.ceil(VALIDATION_SHARE * len(distinct)) if len(distinct) > 1 else 0  # the only scene stays in train
    held = {scenes[name] for name in random.Random(0).sample(distinct, count)}
    return [
        e.model_copy(update={"split": "val"}) if e.id in named and scenes[named[e.id]] in held else e for e in examples
    ]


def by_image(examples: Iterable[E]) -> list[list[E]]:
    return list(grouped(examples, lambda example: example.image).values())


def with_other_images(examples: Sequence[E]) -> list[E]:
    """For image-blind controls: each image's examples keep their text, and get an image of another scene."""
    scenes = {example.image: example.scene for example in examples}
    images, rng, swaps = list(scenes), random.Random(0), {}
    several = len(set(scenes.values())) > 1
    for image, scene in scenes.items():
        while scenes[other := rng.choice(images)] == scene and several:
            pass
        swaps[image] = other
    shown = {example.image: {"image": example.image, "earlier_images": example.earlier_images} for example in examples}
    return [example.model_copy(update=shown[swaps[example.image]]) for example in examples]


def fingerprint(examples: Sequence[Example]) -> str:
    """Changes with any field or any image's content, but not with where the images lie.

    It is `digest` of the list of these pairs, taken a pair at a time.
    """
    contents, hashed = _contents(examples), hashlib.sha256(b"[[")
    for number, example in enumerate(examples):
        pair = example.model_dump(exclude={"image", "earlier_images"}), *map(contents.__getitem__, example.all_images)
        hashed.update(f"{', ' if number else ''}{json.dumps(pair, sort_keys=True, default=str)}".encode())
    hashed.update(b"]]")
    return hashed.hexdigest()


def rendering_of(
    examples: Sequence[Example], bands: Sequence[int] = (), nodata: float | None = None, stored: Rendering | None = None
) -> Rendering:
    """The rendering that the examples carry, with rules chosen now for the kinds of raster that it lacks.

    The rules `stored` with a run come first. `bands` or `nodata` have the rules chosen anew, and keep the other.
    """
    carried: Rendering = {}
    for example in examples:
        for kind, rule in example.rendering.items():
            if carried.setdefault(kind, rule) != rule:
                raise InputError(
                    f"Example {example.id!r} has another rendering of {kind} rasters than those before it. "
                    "Read the sets together with `georeason data`, or remove `rendering` from their lines."
                )
    return choose_rendering(images_of(examples), bands, nodata, carried | (stored or {}))


def rendered(examples: Sequence[E], rendering: Rendering, folder: Path) -> list[E]:
    """The examples, with each raster that needs the rendering replaced by an 8-bit copy in `folder`."""
    images = track(images_of(examples), "Rendering rasters")
    shown = {image: rendered_copy(image, rendering, folder) for image in images}
    return [example.with_images(shown.__getitem__) for example in examples]


def _contents(examples: Iterable[Example]) -> dict[Path, str]:
    return {image: image_digest(image) for image in images_of(examples)}


def in_split(path: Path, examples: Sequence[Example], split: str) -> list[Example]:
    if not (chosen := [example for example in examples if split in (example.split, POOLED)]):
        present = ", ".join(sorted({example.split for example in examples}))
        raise InputError(f"{path} has no {split} examples. Choose another --split: it has {present}.")
    return chosen
