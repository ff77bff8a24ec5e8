"""RemoteZero's data stage: images and queries, with or without boxes, in OUT/PROFILE/queries."""

from pathlib import Path

from georeason.data.builder import by_split
from georeason.data.examples import Example, by_image, read_examples
from georeason.data.labels import Label, LabelledImage
from georeason.data.notes import Notes
from georeason.data.nwpu_queries import MASKS, name_objects
from georeason.data.readers.folders import find_files
from georeason.demo.intents import generate_intents, intent_labels
from georeason.errors import InputError
from georeason.files import file_digest
from georeason.pipeline.data import Data, is_nwpu, labelled_nwpu, made_once
from georeason.settings import Settings


def prepare_queries(settings: Settings) -> Data:
    """A user's file is read where it lies. No validation split is held out: nothing is chosen by labels."""
    folder = settings.folder / "queries"
    if is_nwpu(settings):
        root, images, content = labelled_nwpu(settings, Notes())
        masks = next(iter(find_files(root, MASKS)), None)
        inputs = {"content": content, "masks": masks and file_digest(masks)}
        path = made_once(settings, folder, inputs, lambda: name_objects(by_split(images), masks, folder / "images"))
    elif not settings.data and settings.generated:
        sizes = settings.split_sizes
        path = made_once(settings, folder, {"sizes": sizes}, lambda: generate_intents(folder / "images", sizes))
    elif not (path := Path(settings.data)).is_file():
        raise InputError("RemoteZero needs DATA to be an examples file; it may have no boxes. See docs/remotezero.md.")
    data = Data.of(path, read_examples(path))
    if not data.train:
        raise InputError(f"{path} has no example whose split is train. Add some.")
    return data


def labelled_test_images(settings: Settings, data: Data) -> list[LabelledImage]:
    """With every label that is known. A label's category is a query for it."""
    if is_nwpu(settings):
        return [
            LabelledImage(image.path, [Label(f"the {label.category}", label.box) for label in image.labels])
            for image in by_split(labelled_nwpu(settings, Notes())[1])["test"]
        ]
    labels = _own_labels if settings.data else lambda group: intent_labels(group[0].image)
    return [LabelledImage(group[0].image, labels(group)) for group in by_image(e for e in data.test if e.entities)]


def _own_labels(group: list[Example]) -> list[Label]:
    return [Label(e.query, own["box"]) for e in group for own in e.entities if own["role"] == "subject"]
