"""A CSV of boxes, with a row for each object."""

import re
from functools import cache
from pathlib import Path

from georeason.data.labels import LabelledImage
from georeason.data.notes import Notes
from georeason.data.readers.folders import Entry, Images, label_files, labelled
from georeason.data.readers.sheets import IMAGE_COLUMN, rows
from georeason.errors import InputError

COLUMNS = {
    "image": IMAGE_COLUMN,
    "label": ("label", "class", "category", "classname", "name"),
    "xmin": ("xmin", "x1", "left"),
    "ymin": ("ymin", "y1", "top"),
    "xmax": ("xmax", "x2", "right"),
    "ymax": ("ymax", "y2", "bottom"),
}


def read_csv(path: Path, notes: Notes) -> list[LabelledImage]:
    images, entries = Images(path), dict[Path, list[Entry]]()
    look_up = cache(images.look_up)
    for file in label_files(path, ".csv"):
        for place, (name, category, *corners) in rows(file, COLUMNS):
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


def _number(text: str, place: str) -> float:
    if re.fullmatch(r"[1-9]\d?,\d{3}", text):
        raise InputError(f"{place}: the comma in {text!r} may mark decimals or thousands. Write the number without it.")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise InputError(f"{place}: {text[:30]!r} is not a number. Give each corner in pixels.") from None
