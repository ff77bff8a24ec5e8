"""A problem is an example of one of six tasks, with its answer and the evidence for it."""

import operator
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self, get_args

from pydantic import Field, model_validator

from georeason.data.answers import boxes_of
from georeason.data.boxes import Box, is_valid
from georeason.data.examples import Example, read_as_examples
from georeason.data.labels import Label
from georeason.settings.geosolver import TaskName
from georeason.settings.loading import validated

TASKS: tuple[str, ...] = get_args(TaskName)
BOX_TASKS = TASKS[:2]


class Reply(NamedTuple):
    """An answer: boxes for grounding and detection, and text for the other tasks."""

    boxes: tuple[Box, ...] = ()
    text: str = ""


class Problem(Example):
    """Boxes are in pixels, those in `think` too. docs/geosolver.md gives the fields."""

    answers: list[str] = []  # each is right; a caption's references
    boxes: list[Box] = []  # detection's targets
    category: str = ""  # the class that is asked about
    evidence: list[Label] = []  # the objects that the reasoning names, in order
    labels: list[Label] = []  # all objects of the image, if the answer was built from them
    # It is from a chat: the query is a whole request, and the reasoning is prose.
    verbatim: bool = Field(default=False, exclude_if=operator.not_)

    @property
    def truths(self) -> list[Reply]:
        if self.task in BOX_TASKS:
            return [Reply(tuple(self.boxes if self.task == "detection" else boxes_of(self.entities, "subject")))]
        return [Reply(text=answer) for answer in self.answers]

    @model_validator(mode="before")
    @classmethod
    def _ground_the_subject(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("task", "multi_entity") == "multi_entity":
            return fields | {"task": "grounding"}
        return fields

    @model_validator(mode="after")
    def _check_truth(self) -> Self:
        if self.task == "grounding" and not self.entities:
            raise ValueError("a grounding problem needs a subject in entities")
        if self.task == "detection" and "boxes" not in self.model_fields_set:
            raise ValueError("a detection problem needs boxes, which is [] if there is nothing to find")
        if self.task not in BOX_TASKS and not any(answer.strip() for answer in self.answers):
            raise ValueError(f"a {self.task} problem needs answers, a list of right texts")
        if not all(map(is_valid, [*self.boxes, *(label.box for label in self.evidence)])):
            raise ValueError("each box must be [x1, y1, x2, y2] with x1 < x2, y1 < y2")
        return self


def as_problems(examples: Iterable[Example], origin: Path | str = "The examples") -> list[Problem]:
    """Examples keep a problem's further fields, which this checks."""
    return [
        e
        if isinstance(e, Problem)
        else validated(Problem, dict(e), f"{origin}, example {e.id!r}:", "docs/geosolver.md")
        for e in examples
    ]


def read_problems(path: Path) -> list[Problem]:
    return read_as_examples(path, Problem)


def of_tasks(problems: Iterable[Problem], tasks: Collection[str]) -> list[Problem]:
    """All, if no task is named."""
    return [problem for problem in problems if not tasks or problem.task in tasks]
