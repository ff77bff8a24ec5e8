"""NWPU VHR-10 (Cheng, Han and colleagues; research use only): its reader, and grounding examples cut from it."""

import random
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from georeason.data.boxes import iou, is_valid
from georeason.data.builders.chips import chip_around
from georeason.data.builders.examples import TRIES_PER_CHIP, placements, save_chip
from georeason.data.examples import Example
from georeason.data.images import open_image
from georeason.data.labels import SPLITS, Label, LabelledImage
from georeason.data.masks import encode, from_coco
from georeason.data.notes import Notes
from georeason.data.readers.coco import INSTANCES, Mask, MaskFile
from georeason.data.readers.downloads import unpacked
from georeason.data.readers.folders import IMAGE_SUFFIXES, find_files, folded, read_as
from georeason.data.readers.releases import Release
from georeason.data.splits import Placement
from georeason.support.batching import grouped
from georeason.support.errors import InputError
from georeason.support.files import numbered_lines
from georeason.support.progress import track

NWPU = Release(
    "NWPU VHR-10",
    "isaaccorley/vhr10",
    "It is by Gong Cheng, Junwei Han and colleagues, for research use only.",
    {"labelled images": 650},
    marker=r"/ground[ _-]truth/[^/]+\.txt$",
    revision="60ecc4be33609184e2224606858cd00b7daba8df",
    files=("NWPU VHR-10 dataset.zip",),
)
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
WHERE = f"Get NWPU VHR-10 from {NWPU.address}, and give its archive, or the folder that holds 'positive image set'."
_SHEET_MARKS = re.compile(r"\s*[,;]\s*|\s*\t\s*(?=[\d(])")  # what a spreadsheet saves in place of commas
_LINE = re.compile(r"\s*" + r"\s*".join([r"\(", r"(\d+)", ",", r"(\d+)", r"\)", ","] * 2) + r"\s*(\d+)\s*")
MASKS = "coco_masks.json"
SLACK = (1.8, 3.5)  # a chip's side, over its object's longer side
SAME_OBJECT = 0.5  # the masks were drawn apart from the boxes, so they are paired by IoU


def read_nwpu(path: Path, notes: Notes) -> list[LabelledImage]:
    root = unpacked(path)
    images = _files(root, "positive image set", IMAGE_SUFFIXES)
    truths = _files(root, "ground truth", (".txt",))
    if unpaired := sorted(images.keys() ^ truths.keys()):
        lone, lacks = (images[unpaired[0]], "labels") if unpaired[0] in images else (truths[unpaired[0]], "image")
        raise InputError(f"{lone} has no {lacks} of the same name. Restore the missing file, or remove this one.")
    labels = {name: read_labels(truths[name], notes) for name in sorted(truths)}
    return [LabelledImage(images[name], labels[name], partly_labelled=frozenset({"vehicle"})) for name in labels]


def read_labels(path: Path, notes: Notes) -> list[Label]:
    labels: dict[Label, None] = {}
    for number, line in numbered_lines(path):
        if not (cells := _SHEET_MARKS.sub(",", line.replace('"', "")).strip(", \t")):
            continue
        if not (found := _LINE.fullmatch(cells)):
            raise InputError(f"{path}, line {number}: {line[:60]!r} is not (x1,y1),(x2,y2),class. Fix or remove it.")
        x1, y1, x2, y2, category = map(int, found.groups())
        if not is_valid((x1, y1, x2, y2)) or not 1 <= category <= len(CATEGORIES):
            raise InputError(f"{path}, line {number}: {line!r} needs x1 < x2, y1 < y2 and a class from 1 to 10.")
        if (label := Label(CATEGORIES[category - 1], (x1, y1, x2, y2))) in labels:
            notes.drop("the box repeats an earlier one", f"{path}, line {number}")
        labels[label] = None
    return list(labels)


def _files(root: Path, folder: str, suffixes: tuple[str, ...]) -> dict[str, Path]:
    """The files of a folder by stem. Copies of the set spell the folder with spaces or underscores."""
    paths = [path for path in find_files(root, *suffixes) if re.sub("[_-]", " ", path.parent.name.lower()) == folder]
    if len({path.parent for path in paths}) > 1:
        raise InputError(f"{root} has several folders '{folder}'. Give the folder of one copy of the set.")
    if paths:
        return {folded(path.stem): path for path in paths}
    raise InputError(f"{root} has no folder '{folder}' with files in it. {WHERE}")


class _Outline(Mask):
    image_id: int
    bbox: tuple[float, float, float, float]

    def overlap(self, label: Label) -> float:
        x, y, width, height = self.bbox
        return iou((x, y, x + width, y + height), label.box)


def name_objects(
    images: Sequence[LabelledImage],
    masks: Path | None,
    folder: Path,
    chips: int,
    held_out_chips: int,
    notes: Notes | None = None,
) -> list[Example]:
    """Up to so many chips of each image. Each holds one object of the class that its query names, and its mask."""
    outlines, examples = _read_outlines(masks) if masks else {}, list[Example]()
    placed = placements(images, notes)
    in_order = sorted((i for i in images if i.path in placed), key=lambda i: SPLITS.index(placed[i.path].split))
    for image in track(in_order, "Cutting chips"):
        place = placed[image.path]
        found = _examples(image, place, outlines.get(folded(image.path.stem), []), folder)
        examples += islice(found, chips if place.split == "train" else held_out_chips)
    return examples


def _examples(image: LabelledImage, place: Placement, outlines: Sequence[_Outline], folder: Path) -> Iterator[Example]:
    """Each of another object. One that stands close to others of its class may get no chip."""
    rng, pixels, left = random.Random(image.path.stem), open_image(image.path), list(image.labels)
    while left:
        for label in rng.choices(left, k=TRIES_PER_CHIP * len(left)):
            chip = chip_around(label.box, pixels.size, rng, SLACK, turned=False)
            alike = [shown for shown in chip.labels(image.labels) if shown.category == label.category]
            if len(alike) == 1 and alike[0].whole and alike == chip.labels([label]):
                break
        else:
            return
        best, mask = max(outlines, key=lambda outline: outline.overlap(label), default=None), None
        if best and best.overlap(label) >= SAME_OBJECT:
            mask = encode(np.asarray(chip.cut(Image.fromarray(from_coco(best.segmentation, pixels.size)))))
        earlier = len(image.labels) - len(left)
        yield Example(
            id=f"{image.path.stem}-{earlier}" if earlier else image.path.stem,
            image=save_chip(chip, image.path, pixels, folder),
            task="grounding",
            split=place.split,
            query=f"the {label.category}",
            entities=[{"role": "subject", "box": alike[0].box}],
            source=place.scene,
            mask_rle=mask,
        )
        left.remove(label)


def _read_outlines(path: Path) -> dict[str, list[_Outline]]:
    found = read_as(MaskFile[_Outline], path, INSTANCES)
    by_id = grouped(found.annotations, lambda outline: outline.image_id)
    return {folded(Path(image.file_name).stem): by_id.get(image.id, []) for image in found.images}
