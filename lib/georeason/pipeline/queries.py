"""RemoteZero's data stage: images and queries, with or without boxes, in OUT/PROFILE/queries."""

from pathlib import Path

from georeason.data.examples import check_images, fingerprint, read_examples, write_records
from georeason.demo.intents import generate_intents
from georeason.errors import InputError
from georeason.pipeline.data import Data
from georeason.pipeline.runs import stage
from georeason.settings import Settings


def prepare_queries(settings: Settings) -> Data:
    """A user's file is read where it lies. No validation split is held out: nothing is chosen by labels."""
    path = Path(settings.data) if settings.data else settings.folder / "queries" / "examples.jsonl"
    if not settings.data and settings.generated:
        sizes = settings.split_sizes
        with stage(path.parent, {"sizes": sizes}, settings) as run:
            if not run.finished:
                write_records(path, generate_intents(path.parent / "images", sizes))
    elif not settings.data or not path.is_file():
        raise InputError("RemoteZero needs DATA to be an examples file; it may have no boxes. See docs/remotezero.md.")
    examples = read_examples(path)
    check_images(examples, path)
    train, val, test = ([e for e in examples if e.split == split] for split in ("train", "val", "test"))
    if not train:
        raise InputError(f"{path} has no example whose split is train. Add some.")
    return Data(path, train, val, test, fingerprint(examples))
