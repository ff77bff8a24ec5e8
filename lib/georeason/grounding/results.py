"""A question about an image, and its result. Boxes are in pixels of that image."""

import operator
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from georeason.data.answers import Entity
from georeason.data.boxes import Box, hull, whole
from georeason.data.examples import MAX_QUERY, POINTING, EarlierImages, Prediction, Task
from georeason.data.readers.folder_names import split_named
from georeason.data.stretch import Rendering
from georeason.grounding.windows import centred

Polygon = list[list[tuple[float, float]]]  # its outer ring, then its holes


def kind_of(windows: int) -> str:
    """The two have thresholds of their own."""
    return "tile" if windows == 1 else "scene"


class Question(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    id: str = ""
    image: Path
    earlier_images: EarlierImages = ()
    query: str = Field(pattern=r"\S", max_length=MAX_QUERY)
    task: Task = "grounding"
    split: str = ""
    verbatim: bool = False  # a problem's field: the query says itself how to answer
    rendering: Rendering = Field(default={})  # of its data set, for rasters of a kind that the run has no rule for
    labelled: bool = False  # a line of an examples file, which is shown and parsed as an evaluation would

    @property
    def all_images(self) -> tuple[Path, ...]:
        return *self.earlier_images, self.image

    @property
    def points(self) -> bool:
        """Whether its answer is a subject's box."""
        return self.task in POINTING

    @model_validator(mode="before")
    @classmethod
    def _notice_labels(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.keys() & {"entities", "answers", "boxes"}:
            return fields | {"labelled": True}
        return fields

    @field_validator("split")
    @classmethod
    def _as_examples_spell_it(cls, split: str) -> str:
        return split_named(split) or split.strip()


class Match(BaseModel):
    entities: list[Entity]
    reasoning: str = ""
    confidence: float = 0  # from 0 to 1. It ranks answers, and is not the chance of being right
    window: Box | None = None  # what the model saw when it wrote the reasoning
    outlines: list[list[Polygon]] = Field(default=[], exclude_if=operator.not_)  # of each entity's mask

    def surroundings(self, size: tuple[int, int]) -> Box:
        """A window like its own, with the entities in the middle: its own may have cut one."""
        x1, y1, x2, y2 = self.window or whole(size)
        return centred(reduce(hull, (entity["box"] for entity in self.entities)), size, int(max(x2 - x1, y2 - y1)))


class Result(Match, Prediction):
    """The best match, as a prediction."""

    image: Path
    query: str
    found: bool | None  # False is "not here". None means that the model wrote no usable answer
    answer: str = Field(default="", exclude_if=operator.not_)  # of a task that is answered in words
    windows: int = 1  # how many were read
    others: list[Match] = Field(default=[], exclude_if=operator.not_)

    def __str__(self) -> str:
        """A model's or a file's text cannot steer the terminal: control characters are shown escaped."""
        lines = [f"{self.image.name}: {self.query}"]
        if not self.found:
            lines.append("  not here" if self.found is False else f"  no usable answer: {self.completion[:200]}")
        if self.answer:
            lines.append(f"  answer: {self.answer}")
        for match in self.matches:
            lines += (f"  {e['role']:8}[{', '.join(f'{edge:.0f}' for edge in e['box'])}]" for e in match.entities)
            lines.append(
                f"  confidence {match.confidence:.2f}" + (match.reasoning and f"; reasoning: {match.reasoning}")
            )
        return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)

    @property
    def kind(self) -> str:
        return kind_of(self.windows)

    @property
    def matches(self) -> list[Match]:
        return [self, *self.others] if self.found else []
