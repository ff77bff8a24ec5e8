"""DOTA and YOLO: a text file for each image, with a line for each object. A polygon gives its enclosing box."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from georeason.boxes import Box, scale
from georeason.data.images import image_size
from georeason.data.labels import LabelledImage
from georeason.data.notes import Notes
from georeason.data.readers.folders import LABEL_FOLDERS, Entry, Images, find_files, label_files, labelled
from georeason.errors import InputError
from georeason.files import numbered_lines, read_yaml

CLASS_LISTS = ("classes.txt", "obj.names", "classes.names")


def read_dota(path: Path, notes: Notes) -> list[LabelledImage]:
    return [labelled(image, _dota_entries(file), notes) for file, image in _pairs(path, notes)]


def read_yolo(path: Path, notes: Notes) -> list[LabelledImage]:
    pairs = list(_pairs(path, notes))
    names = _class_names(Images(path).root)
    return [labelled(image, _yolo_entries(file, names, image_size(image)), notes) for file, image in pairs]


def _pairs(path: Path, notes: Notes) -> Iterator[tuple[Path, Path]]:
    images = Images(path)
    for file in label_files(path, ".txt"):
        if file.name.lower() in CLASS_LISTS:
            continue
        if file == path or file.parent.name.lower() in LABEL_FOLDERS:
            yield file, images.find(file.stem, file)
        elif image := images.look_up(file.stem, file):
            yield file, image
        else:
            notes.drop("no image has the file's name", str(file))


def _dota_entries(file: Path) -> Iterator[Entry]:
    for number, line in numbered_lines(file):
        if line.lower().lstrip().startswith(("imagesource", "gsd")):
            continue
        place, fields = f"{file}, line {number}", line.replace(",", " ").split()
        corners, rest = _numbers(fields[:8]), fields[8:]
        difficulty = rest.pop() if len(rest) > 1 and rest[-1].isdigit() else "0"
        if not corners or not rest or _numbers(rest[:1]):
            raise InputError(f"{place}: {line[:60]!r} is not eight numbers, a class and a difficulty. Repair it.")
        yield Entry(place, " ".join(rest), _enclosing(corners), difficulty != "0")


def _yolo_entries(file: Path, names: dict[int, str], size: tuple[int, int]) -> Iterator[Entry]:
    for number, line in numbered_lines(file):
        place = f"{file}, line {number}"
        category, *values = _numbers(line.split()) or [0]
        if len(values) in (4, 5):  # the fifth is a confidence
            x, y, width, height = values[:4]
            box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        elif len(values) >= 6 and len(values) % 2 == 0:
            box = _enclosing(values)
        else:
            raise InputError(f"{place}: {line[:60]!r} is not 'class x y width height', nor a polygon. Repair it.")
        if max(values) > 1.5:
            raise InputError(f"{place}: YOLO's numbers run from 0 to 1. Divide them by the image's width and height.")
        if category not in names:
            raise InputError(f"{place}: class {category:g} has no name. Add it to the list of class names.")
        x1, y1, x2, y2 = (round(value, 2) for value in scale(box, *size))  # what six decimals resolve
        yield Entry(place, names[int(category)], (x1, y1, x2, y2))


def _class_names(root: Path) -> dict[int, str]:
    for file in find_files(root, ".yaml", ".yml", *CLASS_LISTS):
        if file.name.lower() in CLASS_LISTS:
            return dict(enumerate(line.strip() for _, line in numbered_lines(file)))
        described = read_yaml(file)
        if isinstance(described, dict) and isinstance(names := described.get("names"), list | dict):
            return {key: str(name) for key, name in (names.items() if isinstance(names, dict) else enumerate(names))}
    raise InputError(f"{root} names no classes. Add a data.yaml with 'names', or a classes.txt with one to a line.")


def _numbers(fields: Sequence[str]) -> list[float]:
    """Empty unless all are numbers."""
    try:
        return [float(field) for field in fields]
    except ValueError:
        return []


def _enclosing(points: Sequence[float]) -> Box:
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])
