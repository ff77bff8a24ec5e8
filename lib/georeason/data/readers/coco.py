"""COCO's instances JSON."""

from pathlib import Path

from pydantic import BaseModel

from georeason.data.labels import LabelledImage
from georeason.data.notes import Notes
from georeason.data.readers.folders import Entry, Images, label_files, labelled, read_as
from georeason.errors import InputError


class _Image(BaseModel):
    id: int | str
    file_name: str


class _Category(BaseModel):
    id: int | str
    name: str


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]  # x, y, width, height
    iscrowd: bool = False


class _Instances(BaseModel):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]


def read_coco(path: Path, notes: Notes) -> list[LabelledImage]:
    images = Images(path)
    return [image for file in label_files(path, ".json") for image in _read_file(file, images, notes)]


def _read_file(file: Path, images: Images, notes: Notes) -> list[LabelledImage]:
    coco = read_as(_Instances, file, "a COCO instances file")
    names = {category.id: category.name for category in coco.categories}
    entries: dict[int | str, list[Entry]] = {image.id: [] for image in coco.images}
    if len(entries) < len(coco.images):
        raise InputError(f"{file}: two images have one id. Give each its own.")
    for number, annotation in enumerate(coco.annotations, 1):
        place, (x, y, width, height) = f"{file}, annotation {number}", annotation.bbox
        if annotation.image_id not in entries:
            notes.drop("its image_id is not among the images", place)
        elif annotation.category_id not in names:
            raise InputError(f"{place}: category {annotation.category_id!r} is not listed. Add it to 'categories'.")
        else:
            entry = Entry(place, names[annotation.category_id], (x, y, x + width, y + height), annotation.iscrowd)
            entries[annotation.image_id].append(entry)
    return [labelled(images.find(image.file_name, file), entries[image.id], notes) for image in coco.images]
