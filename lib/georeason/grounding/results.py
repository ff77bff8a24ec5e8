"""A question about an image, and its result. Boxes are in pixels of that image."""

import operator
from functools import reduce
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from georeason.answers import Entity
from georeason.boxes import Box, hull, whole
from georeason.data.examples import Prediction
from georeason.grounding.windows import centred

Polygon = list[list[tuple[float, float]]]  # its outer ring, then its holes


def kind_of(windows: int) -> str:
    """The two have thresholds of their own."""
    return "tile" if windows == 1 else "scene"


class Question(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    id: str = ""
    image: Path
    query: str = Field(pattern=r"\S")
    split: str = ""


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
    windows: int = 1  # how many were read
    others: list[Match] = Field(default=[], exclude_if=operator.not_)

    @property
    def kind(self) -> str:
        return kind_of(self.windows)

    @property
    def matches(self) -> list[Match]:
        return [self, *self.others] if self.found else []
