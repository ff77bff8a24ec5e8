"""RemoteZero's data stage: images and queries, with or without boxes, in OUT/PROFILE/queries."""

from pathlib import Path

from georeason.data.answers import boxes_of
from georeason.data.builders.examples import by_split
from georeason.data.examples import Example, by_image, read_examples
from georeason.data.labels import Label, LabelledImage
from georeason.data.notes import Notes
from georeason.data.readers.folders import find_files
from georeason.data.readers.masked import read_named_earthreason
from georeason.data.readers.releases import EARTHREASON
from georeason.demo.intents import generate_intents, intent_labels
from georeason.demo.nwpu import MASKS, name_objects
from georeason.pipeline import sources
from georeason.runs.splits import Data
from georeason.settings.combined import Settings
from georeason.settings.remotezero import ZeroQueriesConfig
from georeason.support.errors import InputError
from georeason.support.files import file_digest


def prepare_queries(settings: Settings) -> Data:
    """A user's file is read where it lies. No validation split is held out: nothing is chosen by labels."""
    config, path = ZeroQueriesConfig.of(settings), Path(settings.data)
    if not sources.is_examples_file(config):
        path = sources.data_stage(settings, "queries", config, _source)
    data = Data.of(path, read_examples(path), settings)
    if not data.train:
        raise InputError(f"{path} has no example whose split is train. Add some.")
    return data


def labelled_test_images(settings: Settings, data: Data) -> list[LabelledImage]:
    """With every label that is known. A label's category is a query for it."""
    if sources.is_nwpu(settings):
        return [
            LabelledImage(image.path, [Label(f"the {label.category}", label.box) for label in image.labels])
            for image in by_split(sources.labelled_nwpu(settings, Notes()).images)["test"]
        ]
    labels = (lambda group: intent_labels(group[0].image)) if sources.is_generated(settings) else _subject_labels
    return [LabelledImage(group[0].image, labels(group)) for group in by_image(e for e in data.test if e.entities)]


def _subject_labels(group: list[Example]) -> list[Label]:
    return [Label(example.query, box) for example in group for box in boxes_of(example.entities, "subject")]


def _source(config: ZeroQueriesConfig, images: Path, notes: Notes) -> sources.Source:
    if sources.is_generated(config):
        return sources.generated(lambda: generate_intents(images, config.split_sizes))
    if sources.is_nwpu(config):
        nwpu = sources.labelled_nwpu(config, notes)
        masks = next(iter(find_files(nwpu.folder, MASKS)), None)
        inputs = nwpu.inputs | {"masks": masks and file_digest(masks)}
        chips = config.zero_chips, config.zero_held_out_chips
        return inputs, lambda: (name_objects(nwpu.images, masks, images, *chips, notes), nwpu.name)
    if not sources.uses(config, EARTHREASON):
        raise InputError(
            f"DATA={config.data} holds neither EarthReason nor NWPU VHR-10. RemoteZero also takes an examples file, "
            "which may have no boxes. See docs/remotezero.md."
        )
    return sources.released(config, EARTHREASON, read_named_earthreason, notes)
