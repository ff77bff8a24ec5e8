"""Writing and parsing EAR's answer text.

<think>...</think><answer>subject: [(x1,y1),(x2,y2)], object: [(x1,y1),(x2,y2)], ...</answer>
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from typing_extensions import TypedDict  # pydantic refuses typing's on Python 3.11

from georeason.data.boxes import Box, is_valid, remap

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
# What GLM, Qwen-VL and InternVL put around a final answer, a box or a phrase.
_MARKER = re.compile(r"<\|(?:(?:begin|end)_of_box|(?:box|object_ref)_(?:start|end))\|>|</?(?:box|ref)>")

# For `parse_leniently`. A box opens with a bracket or follows a colon, so the 1 of "object 1 [" is not part of it.
_LOOSE_NUMBER = r"(-?(?:\d{1,6}(?:\.\d{1,20})?|\.\d{1,20}))"
_LOOSE_BOX = re.compile(r"[\[(<>:=]\s{0,40}" + r"[\s,;()\[\]<>]{1,40}".join([_LOOSE_NUMBER] * 4) + r"(?!\d)", re.ASCII)
# "Object" is also an everyday word, so it names a role only where it is a label.
_ROLE = re.compile(r"\b(?:(subject)|(object)s?(?:[ _]?(?:\d{1,3}|b?box\w{0,3}))?(?=\W{0,3}(?:[:=\[(<\"]|$)))", re.I)
_JSON_LABEL = re.compile(r'[^{}]{0,200}?"\s*:\s*"(?:the )?(subject|object)', re.IGNORECASE)
_NOTHING = re.compile(r"\W*(?:subject\W+)?(?:none|null)\W*|\s*(?:```(?:json)?\s*)?\[\s*\]\s*`*\s*", re.IGNORECASE)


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


def remap_entities(entities: Sequence[Entity], source: Box, target: Box) -> list[Entity]:
    """From one frame to another, such as from `(0, 0, 1000, 1000)` to an image's pixels, `whole(size)`."""
    return [{"role": entity["role"], "box": remap(entity["box"], source, target)} for entity in entities]


def write_box(box: Box, number_format: str = ".0f", flat: bool = False) -> str:
    x1, y1, x2, y2 = (format(value, number_format) for value in box)
    return f"[{x1}, {y1}, {x2}, {y2}]" if flat else f"[({x1},{y1}),({x2},{y2})]"


def write_answer(entities: Sequence[Entity], think: str, number_format: str = ".0f", flat: bool = False) -> str:
    listed = ", ".join(f"{entity['role']}: {write_box(entity['box'], number_format, flat)}" for entity in entities)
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


def after_reasoning(completion: str) -> str:
    """All of it, if it has no `</think>`."""
    return completion.rpartition("</think>")[2]


def answer_block(completion: str) -> str:
    """The last closed answer block outside the reasoning, less any family's markers. Empty if there is none."""
    body, closed, _ = after_reasoning(completion).rpartition("</answer>")
    _, opened, block = body.rpartition("<answer>")
    return _MARKER.sub("", block) if opened and closed else ""


def with_answer(completion: str, answer: str) -> str:
    return f"<think>{reasoning_of(completion)}</think><answer>{answer}</answer>"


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


def parse_leniently(completion: str) -> Answer:
    """Also reads the forms that untrained models write: no tags, double brackets, JSON, Markdown and box tokens.

    A box without a role is the subject if it is the first and no other is, and else an object. Reasoning never counts.
    """
    strict = parse_answer(completion)
    reply, _, unfinished = after_reasoning(completion).partition("<think>")
    if "<answer>" in unfinished:
        reply = unfinished
    reply = _MARKER.sub("<>", reply.rpartition("<answer>")[2].partition("</answer>")[0])
    labelled = [(role, box) for role, box in _labelled_boxes(reply) if is_valid(box)]
    if strict.parsed and len(strict.entities) >= len(labelled):
        return strict
    entities, has_subject = list[Entity](), any(role == "subject" for role, _ in labelled)
    for role, box in labelled:
        is_subject = role == "subject" or not (role or has_subject)
        entities.append(Entity(role="subject" if is_subject else "object", box=box))
        has_subject |= is_subject
    return Answer(entities, strict.well_tagged, no_target=len(reply) < 100 and bool(_NOTHING.fullmatch(reply)))


def _labelled_boxes(text: str) -> Iterator[tuple[str, Box]]:
    """Each box with its role, or "". That is the label after it in JSON, or else the last one before it."""
    role, end = "", 0
    for found in _LOOSE_BOX.finditer(text):
        before, end = text[end : found.start()], found.end()
        if "{" in before and (label := _JSON_LABEL.match(text, end)):
            role = label[1]
        elif any(map(str.isalpha, before)):  # with only punctuation between them, boxes share a role
            named = _ROLE.findall(before)
            role = "".join(named[-1]) if named else ""
        yield role.lower(), _box(found.groups())


def _box(numbers: Sequence[str | None]) -> Box:
    x1, y1, x2, y2 = (float(number) for number in numbers if number)
    return x1, y1, x2, y2
