"""The `messages` and `images` JSON of ms-swift, LLaMA-Factory and TRL, read and written."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, ValidationError, model_validator

from georeason.data.answers import (
    Entity,
    after_reasoning,
    map_written_boxes,
    parse_answer,
    parse_leniently,
    remap_entities,
    write_answer,
)
from georeason.data.boxes import Box, scale, whole
from georeason.data.examples import E, Example, by_image
from georeason.data.images import image_size
from georeason.data.labels import SPLITS, Split
from georeason.data.notes import Notes
from georeason.data.readers.folders import Images, find_files
from georeason.data.splits import split_images
from georeason.support.errors import InputError, explain
from georeason.support.files import numbered_lines, read_text, write_json, write_text

BoxFrame = Literal["pixels", "1000", "100", "1"]
IMAGE, BOX, PHRASE, INDEX = "<image>", "<bbox>", "<ref-object>", "dataset_info.json"
_THINK = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_STAND_IN = re.compile(f"{BOX}|{PHRASE}")
_NOT_QUERY = re.compile(rf"{IMAGE}|<\|object_ref_(?:start|end)\|>|</?ref>")


class _Part(BaseModel):
    """Of typed content: text, or an image that is named here or in the record's `images`."""

    text: str | None = None
    image: str | None = Field(
        None, validation_alias=AliasChoices("image", "url", "path", AliasPath("image_url", "url"), "image_url")
    )


class _Message(BaseModel):
    role: str = Field(validation_alias=AliasChoices("role", "from"))
    content: str | list[_Part] = Field(validation_alias=AliasChoices("content", "value"))

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text or "" for part in self.content)

    @property
    def image_names(self) -> list[str]:
        parts = [] if isinstance(self.content, str) else self.content
        return [part.image.removeprefix("file://") for part in parts if part.image]


class _Image(BaseModel):
    path: str


class _Objects(BaseModel):
    """ms-swift's stand-ins: each `<bbox>` and `<ref-object>` in the text takes the next of these."""

    ref: list[str] = []
    bbox: list[Box | tuple[float, float]] = []  # or a point
    bbox_type: Literal["real", "norm1"] = "real"
    image_id: list[int] = []  # which image each box is in; the first, if it is left out


class Chat(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    messages: list[_Message] = Field(validation_alias=AliasChoices("messages", "conversations"))
    images: str | list[str | _Image] = Field([], validation_alias=AliasChoices("images", "image"))
    solution: str = ""  # ms-swift's place for the answer in GRPO data
    objects: _Objects = _Objects()
    id: str | None = None
    split: Split | None = None
    box_frame: BoxFrame | None = None
    relation: str | None = None
    source: str | None = None
    task: Any = None  # read by GeoSolver alone

    @model_validator(mode="before")
    @classmethod
    def _join_prompt_and_completion(cls, fields: Any) -> Any:
        """TRL keeps them apart."""
        if isinstance(fields, dict) and isinstance(prompt := fields.get("prompt"), list):
            completion = fields.get("completion")
            return {"messages": prompt + (completion if isinstance(completion, list) else [])} | fields
        return fields

    @model_validator(mode="after")
    def _check_images(self) -> Self:
        if "images" not in self.model_fields_set and not self.image_names:
            raise ValueError("images is missing, and no message names an image")
        return self

    @property
    def image_names(self) -> list[str]:
        images = [self.images] if isinstance(self.images, str) else self.images
        listed = [image if isinstance(image, str) else image.path for image in images]
        return listed or [name for message in self.messages for name in message.image_names]

    @property
    def questions(self) -> list[str]:
        return [message.text for message in self.messages if message.role in ("user", "human")]

    @property
    def is_single(self) -> bool:
        """Whether it is one question about one image."""
        return len(self.image_names) == len(self.questions) == 1

    def filled(self) -> tuple[str, str]:
        """The first question and its reply, with ms-swift's stand-ins filled in."""
        replies = [message.text for message in self.messages if message.role in ("assistant", "gpt")]
        values = {BOX: (str(list(box)) for box in self.objects.bbox), PHRASE: iter(self.objects.ref)}
        query, reply = (
            _STAND_IN.sub(lambda found: next(values[found[0]], found[0]), text)
            for text in (self.questions[0], replies[0] if replies else self.solution)
        )
        return _NOT_QUERY.sub("", query).strip(), reply


class Exchange(NamedTuple):
    """One question about one image, and its reply."""

    place: str
    image: Path
    size: tuple[int, int]
    query: str
    reply: str
    task: str
    frame: BoxFrame

    @classmethod
    def of(cls, chat: Chat, frame: BoxFrame | None, image: Path, size: tuple[int, int], place: str) -> Self:
        """`frame` serves if the record does not state one."""
        if chat.objects.bbox:
            frame = "pixels" if chat.objects.bbox_type == "real" else "1"
        if not (frame := chat.box_frame or frame):
            raise InputError(
                f"{place} does not say what its boxes are measured in. Add --frame pixels, 1000, 100 or 1."
            )
        return cls(place, image, size, *chat.filled(), str(chat.task or "").lower(), frame)

    @property
    def think(self) -> str | None:
        return reasoning_in(self.reply)

    def in_pixels(self, box: Box) -> Box:
        # `remap` would round differently, and so change the fingerprint of examples that a run was trained on.
        (_, _, right, bottom), (width, height) = _bounds(self.frame, self.size), self.size
        return scale(box, 1 / (right / width), 1 / (bottom / height))


def reasoning_in(reply: str) -> str | None:
    return (found[1].strip() if (found := _THINK.match(reply)) else "") or None


def write_chats(folder: Path, examples: Sequence[Example], instruction: str, frame: BoxFrame | None) -> list[Path]:
    """A file for each split, so that no trainer is handed test examples.

    Without a frame, boxes are ms-swift's stand-ins, which it writes in the frame of whichever model it trains.
    With one, they are text, and LLaMA-Factory gets its index of the files.
    """
    in_words = {None: "in your usual frame", "pixels": "in pixels"}.get(frame, f"from 0 to {frame}")
    system, lines = instruction.replace("{frame}", in_words), dict[Path, list[str]]()
    for group in by_image(examples):
        size = image_size(group[0].image)
        for example in group:
            record = json.dumps(_chat_record(example, size, system, frame), ensure_ascii=False)
            lines.setdefault(folder / f"{example.split}.jsonl", []).append(record)
    for path, records in lines.items():
        write_text(path, "\n".join(records) + "\n")
    if frame:
        tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
        layout = {"formatting": "sharegpt", "columns": {"messages": "messages", "images": "images"}, "tags": tags}
        write_json(folder / INDEX, {f"georeason_{path.stem}": {"file_name": path.name} | layout for path in lines})
    else:  # an earlier export's would have LLaMA-Factory train on the stand-ins as text
        (folder / INDEX).unlink(missing_ok=True)
    return list(lines)


def _chat_record(example: Example, size: tuple[int, int], system: str, frame: BoxFrame | None) -> dict[str, Any]:
    think = example.think or ""
    if example.unlabelled:
        raise InputError(f"Example {example.id!r} has no boxes, and so no answer to export. Remove it.")
    if marker := next((marker for marker in (IMAGE, BOX, PHRASE) if marker in example.query + think), None):
        raise InputError(f"Example {example.id!r} holds {marker}, which is a stand-in in this format. Reword it.")
    written = frame or "pixels"
    entities = remap_entities(example.entities, whole(size), _bounds(written, size))
    answer = solution = write_answer(entities, think, {"pixels": ".10g", "1": ".3f"}.get(written, ".0f"))
    record: dict[str, Any] = {"images": list(map(str, example.all_images)), "solution": solution, "box_frame": written}
    if not frame:
        reasoning, tag, boxes = solution.partition("</think>")
        answer = reasoning + tag + map_written_boxes(boxes, lambda _: BOX)
        record["objects"] = {"ref": [], "bbox": [entity["box"] for entity in entities], "bbox_type": "real"}
        record["objects"] |= {"image_id": [last] * len(entities)} if (last := len(example.earlier_images)) else {}
    turns = {"system": system, "user": IMAGE * len(example.all_images) + example.query, "assistant": answer}
    messages = [{"role": role, "content": content} for role, content in turns.items()]
    return {"messages": messages} | record | example.model_dump(include={"id", "split", "relation", "source"})


def read_multi_entity(
    path: Path, notes: Notes, frame: BoxFrame | None = None, images: Path | None = None
) -> list[Example]:
    return read_chats(path, notes, frame, _entity_fields, Example, images)


def read_chats(
    path: Path,
    notes: Notes,
    frame: BoxFrame | None,
    answer_fields: Callable[[Exchange, Notes], dict[str, Any] | None],
    kind: type[E],
    images: Path | None = None,
) -> list[E]:
    """A record's split is its own, or else its file's name says it."""
    files = [file for file in find_files(path, ".json", ".jsonl") if file.name != INDEX]
    if not files:
        raise InputError(f"{path} is not a JSON file, and holds none. Check the path.")
    found, rows = Images(path, images), list[dict[str, Any]]()
    for file in files:
        for index, (place, chat) in enumerate(chats(file)):
            if (said := exchange(chat, frame, found, file, place, notes)) and (fields := answer_fields(said, notes)):
                fields |= {"query": said.query, "image": said.image, "relation": chat.relation, "source": chat.source}
                fields |= {"earlier_images": [found.find(name, file, place) for name in chat.image_names[:-1]]}
                split = chat.split or split_of(file)
                rows.append(fields | {"id": chat.id or f"{file.stem}-{index}", "split": split, "place": place})
    return validated(rows, kind, notes)


def split_of(file: Path) -> Split | None:
    """The one split that a file's name mentions."""
    named = [split for split in SPLITS if split in re.split(r"[\W_]", file.stem.lower())]
    return named[0] if len(named) == 1 else None


def validated(rows: list[dict[str, Any]], kind: type[E], notes: Notes) -> list[E]:
    """Examples from their fields and `place`. If none has a split, images are split by scene."""
    if unsplit := [row for row in rows if not row["split"]]:
        if len(unsplit) < len(rows):
            raise InputError(f"{unsplit[0]['place']} has no split, but others do. Add 'split', or name its file train.")
        sources = [(row["image"], row.get("source")) for row in rows]
        pairs = ((row, earlier) for row in rows for earlier in row.get("earlier_images", ()))
        sources += [(image, str(earlier)) for row, earlier in pairs for image in (earlier, row["image"])]  # one place
        placed = split_images((image for image, _ in sources), sources=sources)
        rows = [row | {"split": placed[row["image"]].split, "source": placed[row["image"]].scene} for row in rows]
    examples: dict[str, E] = {}
    for row in rows:
        place = row.pop("place")
        if row["id"] in examples:
            notes.repair("its id was taken, so it got a suffix", place)
            row["id"] += f"-{len(examples)}"
        try:
            examples[row["id"]] = kind(**row)
        except ValidationError as error:
            notes.drop(explain(error), place)
    return list(examples.values())


def chats(file: Path) -> Iterator[tuple[str, Chat]]:
    """From one JSON list, or from an object on each line."""
    place, text = str(file), read_text(file)
    try:
        if text.lstrip().startswith("["):
            for number, record in enumerate(json.loads(text), 1):
                yield (place := f"{file}, record {number}"), Chat.model_validate(record)
        else:
            for number, line in numbered_lines(file):
                yield (place := f"{file}, line {number}"), Chat.model_validate_json(line)
    except (ValueError, RecursionError) as error:
        cause = explain(error) if isinstance(error, ValidationError) else error
        raise InputError(f"{place}: {cause}. Each record must be a JSON object with 'messages' and 'images'.") from None


def exchange(
    chat: Chat, frame: BoxFrame | None, images: Images, file: Path, place: str, notes: Notes
) -> Exchange | None:
    """Its boxes are in the last image. An earlier one of the same size serves, as two dates of one place do."""
    if len(chat.questions) != 1 or not chat.image_names:
        notes.drop("it is not one question about some images", place)
        return None
    paths = [images.find(name, file, place) for name in chat.image_names]
    sizes, boxed = list(map(image_size, paths)), chat.objects.image_id or [0] * len(chat.objects.bbox)
    if any(sizes[number : number + 1] != sizes[-1:] for number in boxed):
        notes.drop("a box is in an image of another size than its last", place)
        return None
    return Exchange.of(chat, frame, paths[-1], sizes[-1], place)


def _entity_fields(said: Exchange, notes: Notes) -> dict[str, Any] | None:
    """EAR's answer, or another spelling that names a subject. A lone box without a role is a subject alone."""
    answer, entities = parse_leniently(said.reply), list[Entity]()
    has_roles = "subject" in after_reasoning(said.reply).lower()
    if not (parse_answer(said.reply).parsed or len(answer.entities) == 1 or (answer.parsed and has_roles)):
        notes.drop("its answer is neither one box nor boxes called subject and object", said.place)
        return None
    for entity in answer.entities:
        if not (box := notes.usable(said.in_pixels(entity["box"]), said.size, said.place)):
            return None
        entities.append({"role": entity["role"], "box": box})
    task = "grounding" if entities and not has_roles else "multi_entity"
    return {"entities": entities, "think": said.think, "task": task}


def _bounds(frame: BoxFrame, size: tuple[int, int]) -> Box:
    return whole(size) if frame == "pixels" else (0, 0, int(frame), int(frame))
