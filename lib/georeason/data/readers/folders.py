"""Finding a data set's files, and pairing labels with images, however the copy was unpacked or renamed."""

import os
import unicodedata
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError

from georeason.boxes import Box
from georeason.data.images import image_size
from georeason.data.labels import Label, LabelledImage, plain_category
from georeason.data.notes import Notes
from georeason.errors import InputError, explain
from georeason.files import read_text

T = TypeVar("T")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp")
LABEL_FOLDERS = ("annotations", "labels", "labeltxt")


class Entry(NamedTuple):
    """A box as a label file has it."""

    place: str
    category: str
    box: Box
    difficult: bool = False


def folded(name: str) -> str:
    """Systems differ in letter case and in how they store accents."""
    return unicodedata.normalize("NFC", name).lower()


def find_files(path: Path, *suffixes: str) -> list[Path]:
    """`path` if it is a file, else the files with these suffixes anywhere below it, in order. None is hidden."""
    if path.is_file():
        return [path]
    found, seen = list[Path](), set[str]()
    for folder, children, names in os.walk(path, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # a link back up
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(child for child in children if not child.startswith((".", "__MACOSX")))
        found += (Path(folder, name) for name in names if name.lower().endswith(suffixes) and name[0] != ".")
    return sorted(found, key=lambda file: folded(str(file)))


def label_files(path: Path, suffix: str, where: str = "Check the path and the format.") -> list[Path]:
    if files := find_files(path, suffix):
        return files
    raise InputError(f"{path} {f'holds no {suffix} file' if path.exists() else 'does not exist'}. {where}")


def read_as(kind: type[T], file: Path, name: str) -> T:
    """A JSON file's contents, checked against `kind`."""
    try:
        return TypeAdapter(kind).validate_json(read_text(file))
    except ValidationError as error:
        raise InputError(f"{file} is not {name} ({explain(error)}). Give the path of one.") from None


class Images:
    """The images that belong to the labels at `path`: those below it, or beside a folder of labels."""

    def __init__(self, path: Path) -> None:
        folder = path.absolute() if path.is_dir() else path.absolute().parent
        self.root = folder.parent if folder.name.lower() in LABEL_FOLDERS else folder

    @cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for path in find_files(self.root, *IMAGE_SUFFIXES):
            found.setdefault(folded(path.stem), []).append(path)
        return found

    def look_up(self, name: str, labels: Path) -> Path | None:
        """Among images of one stem: the one with this very name, then the one whose folders are most alike."""
        wanted = PurePosixPath(name.strip().replace("\\", "/"))
        is_image = wanted.suffix.lower() in IMAGE_SUFFIXES
        if is_image and (direct := labels.absolute().parent / wanted).is_file():
            return direct
        found = self._by_stem.get(folded(wanted.stem if is_image else wanted.name), [])
        if len(found) < 2:
            return found[0] if found else None
        near = {*labels.absolute().parent.parts, *wanted.parent.parts}
        ranks = {path: (folded(path.name) == folded(wanted.name), len(near & {*path.parts})) for path in found}
        first, second, *_ = sorted(found, key=ranks.__getitem__, reverse=True)
        if ranks[first] == ranks[second]:
            raise InputError(f"{labels}: {name!r} could be {first} or {second}. Move or rename one of them.")
        return first

    def find(self, name: str, labels: Path, place: str = "") -> Path:
        if image := self.look_up(name, labels):
            return image
        raise InputError(f"{place or labels}: no image {name!r} is in or below {self.root}. Put the images there.")


def labelled(image: Path, entries: Iterable[Entry], notes: Notes) -> LabelledImage:
    size, labels = image_size(image), dict[Label, None]()
    for entry in entries:
        if not entry.category.strip():
            raise InputError(f"{entry.place}: the box has no class. Name one, or remove the box.")
        if box := notes.usable(entry.box, size, entry.place):
            label = Label(plain_category(entry.category), box, whole=not entry.difficult)
            if label in labels:
                notes.drop("the box repeats an earlier one", entry.place)
            labels[label] = None
    return LabelledImage(image, list(labels))
