"""Problems from VRSBench, class folders, caption files, and chats with reasoning. See docs/geosolver.md."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from georeason.answers import answer_block, find_written_boxes, map_written_boxes, write_box
from georeason.boxes import scale
from georeason.data.chat import BoxFrame, Exchange, chats, exchange, read_chats, validated
from georeason.data.images import image_size
from georeason.data.labels import Label, plain_category
from georeason.data.notes import Notes
from georeason.data.readers.folders import IMAGE_SUFFIXES, Images, find_files, folded, label_files, read_as
from georeason.data.splits import Split
from georeason.errors import InputError
from georeason.tasks.posing import CLASSIFY, DESCRIBE
from georeason.tasks.problems import Problem
from georeason.tasks.traces import PIXELS

WHERE = {
    "vrsbench": "Get VRSBench from https://huggingface.co/datasets/xiang709/VRSBench, and unpack its images beside "
    "VRSBench_train.json and the VRSBench_EVAL files.",
    "classes": "Give a folder that has one folder of images for each class.",
    "captions": "Give a JSON file laid out as RSICD's or NWPU-Captions', with the images in or below its folder.",
}
CAPTION_WORDS = 8  # a chat's answer this long, with no task named, is a caption
_VRS_TASKS = {
    "referring": "grounding",
    "refer": "grounding",
    "cap": "captioning",
    "caption": "captioning",
    "vqa": "vqa",
}
_VRS_BOX = re.compile(r"\{" + r"<(-?\d+(?:\.\d+)?)>" * 4 + r"\}")
_VRS_TAG = re.compile(r"\s*\[(refer|caption|vqa)\]\s*")
_SPLITS: dict[str, Split] = {"train": "train", "restval": "train", "val": "val", "valid": "val", "test": "test"}


class _Evaluated(BaseModel, coerce_numbers_to_str=True):
    image_id: str
    question: str
    ground_truth: str


class _Sentence(BaseModel):
    raw: str


class _Captioned(BaseModel, extra="allow"):
    filename: str = Field(validation_alias=AliasChoices("filename", "file_name"))
    split: str = ""
    sentences: list[_Sentence] = []

    @property
    def captions(self) -> list[str]:
        """RSICD lists them; NWPU-Captions has the keys raw, raw_1 and so on."""
        keyed = [text for key, text in (self.model_extra or {}).items() if re.fullmatch(r"raw(_\d+)?", key)]
        return [" ".join(str(text).split()) for text in [*(s.raw for s in self.sentences), *keyed] if str(text).strip()]


def read_vrsbench(path: Path, notes: Notes) -> list[Problem]:
    """Its evaluation files are the test split. Boxes run from 0 to 100."""
    images, rows = Images(path), []
    for file in label_files(path, ".json", WHERE["vrsbench"]):
        for number, (split, kind, image, query, answer, place) in enumerate(_vrs_records(file, images, notes)):
            row = {
                "id": f"{file.stem}-{number}",
                "split": split,
                "official_split": True,
                "image": image,
                "place": place,
            }
            row |= {"task": _VRS_TASKS[kind], "query": query}
            if row["task"] != "grounding":
                rows.append(row | {"answers": [answer]})
            elif not (found := _VRS_BOX.search(answer)):
                notes.drop("its answer is not a box such as {<25><40><33><60>}", place)
            else:
                (x1, y1, x2, y2), (width, height) = map(float, found.groups()), image_size(image)
                if box := notes.usable(scale((x1, y1, x2, y2), width / 100, height / 100), (width, height), place):
                    target = [Label("target", box)]
                    rows.append(
                        row | {"entities": [{"role": "subject", "box": box}], "evidence": target, "labels": target}
                    )
    if not rows:
        raise InputError(f"{path} holds none of VRSBench's files. {WHERE['vrsbench']}")
    return validated(rows, Problem, notes)


def _vrs_records(file: Path, images: Images, notes: Notes) -> Iterator[tuple[Split, str, Path, str, str, str]]:
    if found := re.fullmatch(r"vrsbench_eval_(referring|cap|vqa)", folded(file.stem)):
        for number, row in enumerate(read_as(list[_Evaluated], file, "a VRSBench evaluation file"), 1):
            place = f"{file}, record {number}"
            yield "test", found[1], images.find(row.image_id, file, place), row.question, row.ground_truth, place
    elif folded(file.stem) == "vrsbench_train":
        for place, chat in chats(file):
            if said := exchange(chat, "100", images, file, place, notes):
                if tag := _VRS_TAG.match(said.query):
                    query, marked = said.query[tag.end() :], re.search("<p>(.*?)</p>", said.query)
                    yield "train", tag[1], said.image, marked[1] if marked else query, said.reply, place
                else:
                    notes.drop("its question does not begin with [refer], [caption] or [vqa]", place)


def read_classes(path: Path, notes: Notes) -> list[Problem]:
    """A folder above the classes' folders that is called train, val or test gives the split."""
    files = find_files(path, *IMAGE_SUFFIXES)
    if len({folded(file.parent.name) for file in files}) < 2:
        raise InputError(f"{path} does not hold images of two classes. {WHERE['classes']}")
    rows: list[dict[str, Any]] = []
    for file in files:
        name = plain_category(re.sub("(?<=[a-z])(?=[A-Z])", " ", file.parent.name))
        above = file.relative_to(path).parts[:-2]
        split = next((_SPLITS[folded(part)] for part in above if folded(part) in _SPLITS), None)
        row = {"id": file.relative_to(path).as_posix(), "image": file.absolute(), "split": split, "place": str(file)}
        rows.append(row | {"task": "classification", "answers": [name]})
    query = f"{CLASSIFY} Choose from: {', '.join(sorted({row['answers'][0] for row in rows}))}."
    return validated([row | {"query": query} for row in rows], Problem, notes)


def read_captions(path: Path, notes: Notes) -> list[Problem]:
    images, rows = Images(path), []
    for file in label_files(path, ".json", WHERE["captions"]):
        lists = read_as(dict[str, list[_Captioned] | str], file, "a file of captions")
        for key, record in ((key, r) for key, own in lists.items() if isinstance(own, list) for r in own):
            place, split = f"{file}, {record.filename}", _SPLITS.get(folded(record.split))
            row = {"id": record.filename, "image": images.find(f"{key}/{record.filename}", file, place), "place": place}
            row |= {"split": split, "official_split": bool(split)}
            rows.append(row | {"task": "captioning", "query": DESCRIBE, "answers": record.captions})
    return validated(rows, Problem, notes)


def read_reasoned(path: Path, notes: Notes, frame: BoxFrame | None = None) -> list[Problem]:
    """Chats answered as `<think>…</think><answer>…</answer>`, as Geo-CoT380k's are."""
    return read_chats(path, notes, frame, _reasoned_fields, Problem)


def _reasoned_fields(said: Exchange, notes: Notes) -> dict[str, Any] | None:
    """Without a `task`, the answer tells: one box, several, a number, a sentence, or a few words."""
    answer = answer_block(said.reply).strip()
    if not answer:
        notes.drop("it has no answer in <answer> tags", said.place)
        return None
    boxes = [
        notes.usable(said.in_pixels(box), image_size(said.image), said.place) for box in find_written_boxes(answer)
    ]
    if None in boxes:
        return None
    worded = "counting" if answer.isdecimal() else "captioning" if len(answer.split()) >= CAPTION_WORDS else "vqa"
    task = said.task or (worded if not boxes else "grounding" if len(boxes) == 1 else "detection")
    truth: dict[str, dict[str, Any]] = {
        "grounding": {"entities": [{"role": "subject", "box": box} for box in boxes[:1]]},
        "detection": {"boxes": boxes},
    }
    think = said.think and map_written_boxes(said.think, lambda box: write_box(said.in_pixels(box), PIXELS))
    return {"task": task, "think": think} | truth.get(task, {"answers": [answer]})


READERS: dict[str, Callable[[Path, Notes], list[Problem]]] = {
    "vrsbench": read_vrsbench,
    "classes": read_classes,
    "captions": read_captions,
}
