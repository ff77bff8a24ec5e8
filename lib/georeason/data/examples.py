"""The example and prediction records, and their JSON Lines files. docs/data.md gives the fields."""

import math
import operator
import os
import random
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from georeason.answers import TAGS, Entity, boxes_of
from georeason.boxes import area, intersection, is_valid
from georeason.data.images import image_size
from georeason.data.masks import Rle, fits
from georeason.data.splits import VALIDATION_SHARE, Split, pictures
from georeason.errors import InputError, explain
from georeason.files import digest, file_digest, numbered_lines, write_text

FORMAT = 1
Task = Literal["multi_entity", "grounding", "detection", "counting", "classification", "vqa", "captioning"]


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
    task: Task = "multi_entity"
    split: Split
    query: str = Field(pattern=r"\S")
    think: str | None = None
    relation: str | None = None
    source: str | None = None  # the image that a chip was cut from
    # A published split is kept as it is, even if it shares images.
    official_split: bool = Field(default=False, exclude_if=operator.not_)

    @property
    def scene(self) -> str:
        """Examples of one scene are not independent: they share a split, and are resampled together."""
        return self.source or str(self.image)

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
    records, lines = [], dict[str, int]()
    for number, line in numbered_lines(path):
        try:
            record = kind.model_validate_json(line)
        except ValidationError as error:
            fix = f"Each line must be one {kind.__name__.lower()} as a JSON object (docs/data.md)."
            raise InputError(f"{path}, line {number}: {explain(error)}. {fix}") from None
        if (name := getattr(record, "id", "")) and lines.setdefault(name, number) != number:
            raise InputError(f"{path}, line {number}: id {name!r} repeats line {lines[name]}. Rename one.")
        records.append(record)
    return records


def read_predictions(path: Path) -> list[Prediction]:
    return read_lines(path, Prediction)


def read_examples(path: Path) -> list[Example]:
    return read_as_examples(path, Example)


def read_as_examples(path: Path, kind: type[E]) -> list[E]:
    """The examples of a file, with absolute image paths."""
    folder = path.resolve().parent
    examples = read_lines(path, kind)
    if not examples:
        raise InputError(f"{path} holds no examples. Write one JSON object per line (docs/data.md).")
    return [e.model_copy(update={"image": Path(os.path.normpath(folder / e.image))}) for e in examples]


def write_records(path: Path, records: Iterable[Record]) -> None:
    """Images under the file's folder are stored relative to it, so the folder can move."""
    folder, lines = path.resolve().parent, []
    for record in records:
        if isinstance(record, Example):
            image = record.image.resolve()
            stored = image.relative_to(folder) if image.is_relative_to(folder) else image
            record = record.model_copy(update={"image": stored})
        lines.append(record.model_dump_json() + "\n")
    write_text(path, "".join(lines))


def check_images(examples: Sequence[Example], origin: Path) -> None:
    """Stop unless every image opens, holds its boxes, and lies in one split only or in official ones."""
    sizes: dict[Path, tuple[int, int]] = {}
    contents: dict[Path, str] = {}
    first: dict[str, Example] = {}
    for example in examples:
        place, image = f"{origin}, example {example.id!r}", example.image
        if image not in sizes:
            if not image.is_file():
                raise InputError(f"{place}: {image} is missing. Give a path absolute or relative to the file.")
            sizes[image], contents[image] = image_size(image), file_digest(image)
        for box in (entity["box"] for entity in example.entities):
            if area(intersection(box, (0, 0, *sizes[image]))) < area(box) / 2:
                raise InputError(f"{place}: box {list(box)} lies outside the {sizes[image]} image. Give pixels.")
            if max(box) <= 1 < min(sizes[image]):
                raise InputError(f"{place}: box {list(box)} runs from 0 to 1. Multiply by the image's size.")
        if example.mask_rle and example.split == "test" and not fits(example.mask_rle, sizes[image]):
            raise InputError(f"{place}: mask_rle must be a COCO run-length code of size {[*sizes[image][::-1]]}.")
        for key in (contents[image], example.scene):
            other = first.setdefault(key, example)
            if other.split != example.split and not (other.official_split and example.official_split):
                raise InputError(
                    f"{place} ({example.split}) shows the same image as {other.id!r} ({other.split}), "
                    "which would leak answers. Put both in one split."
                )


def overlap(examples: Sequence[Example]) -> str:
    """Says how many images the official splits share, if they do."""
    splits: dict[Path, set[Split]] = {}
    for example in examples:
        if example.official_split:
            splits.setdefault(example.image, set()).add(example.split)
    shared = sum(len(found) > 1 for found in splits.values())
    return f"The official splits share {shared:,} of their {len(splits):,} images, and are kept so." if shared else ""


def with_validation(examples: Sequence[E]) -> list[E]:
    """Hold out a share of the training scenes, unless the examples have a validation split already."""
    if any(example.split == "val" for example in examples):
        return list(examples)
    train = [example for example in examples if example.split == "train"]
    contents = pictures(example.image for example in train if not example.source)
    scenes = {e.id: e.source or contents[e.image] for e in train}  # copies of an image are one scene
    distinct = sorted(set(scenes.values()))
    held = set(random.Random(0).sample(distinct, math.ceil(VALIDATION_SHARE * len(distinct))))
    return [e.model_copy(update={"split": "val"}) if scenes.get(e.id) in held else e for e in examples]


def by_image(examples: Iterable[E]) -> list[list[E]]:
    groups: dict[Path, list[E]] = {}
    for example in examples:
        groups.setdefault(example.image, []).append(example)
    return list(groups.values())


def fingerprint(examples: Sequence[Example]) -> str:
    """Changes with any field or any image's content, but not with where the images lie."""
    contents = {image: file_digest(image) for image in {e.image for e in examples}}
    return digest([(e.model_dump(exclude={"image"}), contents[e.image]) for e in examples])
