"""A CSV of boxes, with a row for each object."""

import csv
import io
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from georeason.data.labels import LabelledImage
from georeason.data.notes import Notes
from georeason.data.readers.folders import Entry, Images, label_files, labelled
from georeason.errors import InputError
from georeason.files import read_text

# Each column's spellings, without case or punctuation. An earlier one wins.
COLUMNS = (
    ("imagepath", "image", "filename", "imagename", "file", "path", "imageid"),
    ("label", "class", "category", "classname", "name"),
    ("xmin", "x1", "left"),
    ("ymin", "y1", "top"),
    ("xmax", "x2", "right"),
    ("ymax", "y2", "bottom"),
)
SEPARATORS = ",;\t|"
HEADER_WITHIN = 20  # lines


def read_csv(path: Path, notes: Notes) -> list[LabelledImage]:
    images, entries = Images(path), dict[Path, list[Entry]]()
    look_up = cache(images.look_up)
    for file in label_files(path, ".csv"):
        for place, (name, category, *corners) in _rows(file):
            if not category and not any(corners):
                notes.drop("the row has no box", place)
                continue
            x1, y1, x2, y2 = (_number(text, place) for text in corners)
            image = look_up(name, file) or images.find(name, file, place)
            entries.setdefault(image, []).append(Entry(place, category, (x1, y1, x2, y2)))
    boxes = [entry.box for listed in entries.values() for entry in listed]
    if boxes and max(map(max, boxes)) <= 1:
        raise InputError(f"{path}: no corner is above 1, so these are not pixels. Multiply by each image's size.")
    return [labelled(image, listed, notes) for image, listed in entries.items()]


def _rows(file: Path) -> Iterator[tuple[str, list[str]]]:
    """The cells of `COLUMNS` in each row below the header."""
    lines = io.StringIO(read_text(file)).readlines()
    try:
        first, separator, header = _header(file, lines)
        columns, reader = _columns(header), csv.reader(lines[first:], delimiter=separator, skipinitialspace=True)
        for row in reader:
            place, cells = f"{file}, line {first + reader.line_num}", [cell.strip() for cell in row]
            if any(cells[len(header) :]):
                raise InputError(f"{place} has more cells than the header. Quote any that holds {separator!r}.")
            if any(cells) and row != header:
                yield place, [cells[column] if column < len(cells) else "" for column in columns]
    except csv.Error as error:
        raise InputError(f"{file} is not valid CSV ({error}). Check its quotes.") from None


def _header(file: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:HEADER_WITHIN], 1):
        for separator in SEPARATORS:
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if len(_columns(header)) == len(COLUMNS):
                return number, separator, header
    raise InputError(f"{file} has no header with the columns image, label, xmin, ymin, xmax and ymax. Add one.")


def _columns(header: list[str]) -> list[int]:
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    found = ([names.index(name) for name in spellings if name in names] for spellings in COLUMNS)
    return [columns[0] for columns in found if columns]


def _number(text: str, place: str) -> float:
    if re.fullmatch(r"[1-9]\d?,\d{3}", text):
        raise InputError(f"{place}: the comma in {text!r} may mark decimals or thousands. Write the number without it.")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise InputError(f"{place}: {text[:30]!r} is not a number. Give each corner in pixels.") from None
