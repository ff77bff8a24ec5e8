"""Writing and parsing EAR's answer text.

<think>...</think><answer>subject: [(x1,y1),(x2,y2)], object: [(x1,y1),(x2,y2)], ...</answer>
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from typing_extensions import TypedDict  # pydantic refuses typing's on Python 3.11

from georeason.boxes import Box, is_valid, remap, scale

Role = Literal["subject", "object"]
TAGS = ("<think>", "</think>", "<answer>", "</answer>")
COLOURS = {"subject": "#ff2d95", "object": "#35f06b"}  # of each role, in every picture
NO_TARGET = "none"
INSTRUCTION = (
    "Locate the subject of the description and each object it relates to. Reply as "
    "<think>reasoning</think><answer>subject: [(x1,y1),(x2,y2)], object: [(x1,y1),(x2,y2)]</answer> "
    "with coordinates {frame}."
)
POINTING_INSTRUCTION = (
    "Locate what the query asks for. Reply as <think>reasoning</think><answer>subject: [(x1,y1),(x2,y2)]</answer> "
    "with coordinates {frame}."
)

_NUMBER = r"\s*(-?(?:\d+(?:\.\d*)?|\.\d+))\s*"
_CORNERS = rf"\s*\({_NUMBER},{_NUMBER}\)\s*,\s*\({_NUMBER},{_NUMBER}\)\s*"
_FLAT = ",".join([_NUMBER] * 4)
_ENTITY = re.compile(rf"\b(subject|object)\s*:\s*\[(?:{_CORNERS}|{_FLAT})\]", re.IGNORECASE | re.ASCII)
_WRITTEN_BOX = re.compile(rf"\[(?:{_CORNERS}|{_FLAT})\]", re.ASCII)
_ANY_BOX = re.compile(r"(?<![\w.])" + r"[\s,;()\[\]<>]{1,8}".join([r"(\d{1,6}(?:\.\d+)?)"] * 4), re.ASCII)
_TAG = re.compile("(" + "|".join(TAGS) + ")")


class Entity(TypedDict):
    role: Role
    box: Box


@dataclass(frozen=True)
class Answer:
    entities: list[Entity]
    well_tagged: bool  # exactly one think block, then one answer block, and nothing else
    no_target: bool

    @property
    def parsed(self) -> bool:
        return bool(self.entities) or self.no_target


def boxes_of(entities: Sequence[Entity], role: Role) -> list[Box]:
    return [entity["box"] for entity in entities if entity["role"] == role]


def scale_entities(entities: Sequence[Entity], x: float, y: float) -> list[Entity]:
    return [{"role": entity["role"], "box": scale(entity["box"], x, y)} for entity in entities]


def remap_entities(entities: Sequence[Entity], source: Box, target: Box) -> list[Entity]:
    return [{"role": entity["role"], "box": remap(entity["box"], source, target)} for entity in entities]


def write_box(box: Box, number_format: str = ".0f") -> str:
    x1, y1, x2, y2 = (format(value, number_format) for value in box)
    return f"[({x1},{y1}),({x2},{y2})]"


def write_answer(entities: Sequence[Entity], think: str, number_format: str = ".0f") -> str:
    listed = ", ".join(f"{entity['role']}: {write_box(entity['box'], number_format)}" for entity in entities)
    return f"<think>{think}</think><answer>{listed or NO_TARGET}</answer>"


def find_boxes(text: str) -> list[Box]:
    """Runs of four numbers with only punctuation between them, however a model brackets its boxes."""
    found = ((float(x1), float(y1), float(x2), float(y2)) for x1, y1, x2, y2 in _ANY_BOX.findall(text))
    return [box for box in found if is_valid(box)]


def find_written_boxes(text: str) -> list[Box]:
    """The boxes in either of an answer's two spellings, wherever they stand."""
    return [box for numbers in _WRITTEN_BOX.findall(text) if is_valid(box := _box(numbers))]


def map_written_boxes(text: str, rewrite: Callable[[Box], str]) -> str:
    return _WRITTEN_BOX.sub(lambda found: rewrite(box) if is_valid(box := _box(found.groups())) else found[0], text)


def answer_block(completion: str) -> str:
    """The last closed answer block outside the reasoning. Empty if there is none."""
    body, closed, _ = completion.rpartition("</think>")[2].rpartition("</answer>")
    _, opened, block = body.rpartition("<answer>")
    return block if opened and closed else ""


def reasoning_of(completion: str) -> str:
    return completion.partition("</think>")[0].removeprefix("<think>").strip()


def parse_answer(completion: str) -> Answer:
    """Any text gives an `Answer`."""
    parts = _TAG.split(completion)  # text, tag, text, ..., text
    well_tagged = tuple(parts[1::2]) == TAGS and not "".join(parts[::4]).strip()
    block = answer_block(completion)
    found = (Entity(role=role.lower(), box=_box(numbers)) for role, *numbers in _ENTITY.findall(block))
    entities = [entity for entity in found if is_valid(entity["box"])]
    return Answer(entities, well_tagged, no_target=block.strip().lower() == NO_TARGET)


def _box(numbers: Sequence[str | None]) -> Box:
    x1, y1, x2, y2 = (float(number) for number in numbers if number)
    return x1, y1, x2, y2
