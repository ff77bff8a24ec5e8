"""The reader of NWPU VHR-10 (Cheng, Han and colleagues; research use only)."""

import re
from pathlib import Path

from georeason.boxes import is_valid
from georeason.data.labels import Label, LabelledImage
from georeason.errors import InputError
from georeason.files import numbered_lines

CATEGORIES = (
    "airplane",
    "ship",
    "storage tank",
    "baseball diamond",
    "tennis court",
    "basketball court",
    "ground track field",
    "harbor",
    "bridge",
    "vehicle",
)
WHERE = (
    "Get NWPU VHR-10 from https://huggingface.co/datasets/isaaccorley/vhr10, unpack it, "
    "and give the folder that holds 'positive image set' and 'ground truth'."
)
_LINE = re.compile(r"\s*" + r"\s*".join([r"\(", r"(\d+)", ",", r"(\d+)", r"\)", ","] * 2) + r"\s*(\d+)\s*")


def read_nwpu(root: Path) -> list[LabelledImage]:
    images = _files(root, "positive image set", (".jpg", ".jpeg", ".png", ".tif", ".tiff"))
    truths = _files(root, "ground truth", (".txt",))
    if unpaired := sorted(images.keys() ^ truths.keys()):
        lone, lacks = (images[unpaired[0]], "labels") if unpaired[0] in images else (truths[unpaired[0]], "image")
        raise InputError(f"{lone} has no {lacks} of the same name. Restore the missing file, or remove this one.")
    return [LabelledImage(images[name], read_labels(truths[name])) for name in sorted(truths)]


def read_labels(path: Path) -> list[Label]:
    labels = []
    for number, line in numbered_lines(path):
        found = _LINE.fullmatch(line)
        if not found:
            raise InputError(f"{path}, line {number}: {line[:60]!r} is not (x1,y1),(x2,y2),class. Fix or remove it.")
        x1, y1, x2, y2, category = map(int, found.groups())
        if not is_valid((x1, y1, x2, y2)) or not 1 <= category <= len(CATEGORIES):
            raise InputError(f"{path}, line {number}: {line!r} needs x1 < x2, y1 < y2 and a class from 1 to 10.")
        labels.append(Label(CATEGORIES[category - 1], (x1, y1, x2, y2)))
    return list(dict.fromkeys(labels))


def _files(root: Path, folder: str, suffixes: tuple[str, ...]) -> dict[str, Path]:
    """The files of a folder by stem. Copies of the set spell the folder with spaces or underscores."""
    for child in root.glob("*/"):
        if re.sub("[_-]", " ", child.name.lower()) == folder:
            paths = [p for p in child.iterdir() if p.suffix.lower() in suffixes and not p.name.startswith(".")]
            if paths:
                return {path.stem.lower(): path for path in paths}
    raise InputError(f"{root} has no folder '{folder}' with files in it. {WHERE}")
