"""Pascal VOC: an XML file for each image. DIOR, HRRSD and RSOD come in it."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from georeason.data.labels import LabelledImage
from georeason.data.notes import Notes
from georeason.data.readers.folders import Entry, Images, label_files, labelled
from georeason.errors import InputError


def read_voc(path: Path, notes: Notes) -> list[LabelledImage]:
    images, found = Images(path), []
    for file in label_files(path, ".xml"):
        root = parse(file)
        if root.tag.lower() == "annotation":
            found.append(labelled(image_of(file, root, images), (entry for entry, _ in objects(file, root)), notes))
        else:
            notes.drop("the file is not a VOC annotation", str(file))
    return found


def parse(file: Path) -> ElementTree.Element:
    try:
        return ElementTree.parse(file).getroot()
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"{file} is not valid XML ({error}). Repair it, or get it again.") from None


def image_of(file: Path, root: ElementTree.Element, images: Images) -> Path:
    """The file's own name comes first, because `filename` goes stale when images are renamed."""
    named = (root.findtext("filename") or "").strip()
    own = images.look_up(file.stem + Path(named).suffix, file)
    return own or images.find(named or file.stem, file)


def objects(file: Path, root: ElementTree.Element) -> Iterator[tuple[Entry, ElementTree.Element]]:
    for number, element in enumerate(root.findall("object"), 1):
        place = f"{file}, object {number}"
        try:
            x1, y1, x2, y2 = (float(element.findtext(f"bndbox/{tag}", "")) for tag in ("xmin", "ymin", "xmax", "ymax"))
        except ValueError:
            raise InputError(f"{place} needs a bndbox with numbers in xmin, ymin, xmax and ymax. Repair it.") from None
        difficult = element.findtext("difficult", "").strip() == "1"
        yield Entry(place, element.findtext("name", ""), (x1, y1, x2, y2), difficult), element
