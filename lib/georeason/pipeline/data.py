"""The data stage: from the `data` setting to OUT/PROFILE/data/examples.jsonl."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Self

from georeason import team
from georeason.data.builder import build_examples
from georeason.data.examples import (
    E,
    Example,
    check_images,
    fingerprint,
    overlap,
    read_examples,
    with_validation,
    write_records,
)
from georeason.data.labels import LabelledImage
from georeason.data.notes import Notes
from georeason.data.readers.nwpu import WHERE, fetch_nwpu, read_nwpu
from georeason.data.scenes import generate_examples
from georeason.errors import InputError
from georeason.files import digest, file_digest
from georeason.pipeline.production import ProductionLine, has_sources
from georeason.pipeline.runs import stage
from georeason.settings import Settings
from georeason.table_files import write_notes


@dataclass(frozen=True)
class Splits(Generic[E]):
    path: Path
    train: list[E]
    val: list[E]
    test: list[E]
    fingerprint: str

    @classmethod
    def of(cls, path: Path, examples: Sequence[E]) -> Self:
        check_images(examples, path)
        train, val, test = ([e for e in examples if e.split == split] for split in ("train", "val", "test"))
        return cls(path, train, val, test, fingerprint(examples))


class Data(Splits[Example]):
    @property
    def with_reasoning(self) -> list[Example]:
        return [example for example in self.train if example.think is not None]


def made_once(settings: Settings, folder: Path, inputs: dict[str, Any], make: Callable[[], Sequence[Example]]) -> Path:
    """The examples file of a data stage."""
    path = folder / "examples.jsonl"
    with stage(folder, inputs, settings) as run:
        if not run.finished:
            team.by_the_first(lambda: write_records(path, make()))
    return path


def data_name(data: str, generated: bool) -> str:
    """What to call the data of these two settings, without its path."""
    return Path(data).name or ("generated scenes" if generated else "NWPU VHR-10")


def missing_data(settings: Settings) -> str | None:
    """What is wrong with the `data` setting and where to get data, if anything is."""
    if Path(settings.data).exists() if settings.data else settings.generated or settings.download:
        return None
    problem = (
        f"DATA={settings.data} does not exist." if settings.data else f"The {settings.profile} profile needs DATA."
    )
    return (
        f"{problem} Give an examples file (docs/data.md; the EAR paper's ME-RSRG set is not released), "
        "a folder with the folders rsvg-hr, dior-rsvg or opt-rsvg to build one from (docs/production.md), "
        f"or an NWPU folder. {WHERE}"
    )


def prepare_data(settings: Settings, line: ProductionLine | None = None) -> Data:
    """`line` saves running again the production steps that a notebook has just run."""
    if problem := missing_data(settings):
        raise InputError(problem)
    folder = settings.folder / "data"
    if Path(settings.data).is_relative_to(folder.resolve()):
        raise InputError(f"DATA={settings.data} lies in {folder}, which this run writes. Choose another OUT.")
    inputs, make = _source(settings, folder / "images", line)

    def noted() -> list[Example]:
        made, notes = make()
        write_notes(notes, account := folder / "notes.csv")
        if not made:
            raise InputError(f"{settings.data} gives no example. {account} says what was dropped, and why.")
        return with_validation(made)

    data = Data.of(path := made_once(settings, folder, inputs, noted), read_examples(path))
    examples = data.train + data.val + data.test
    if unlabelled := next((e for e in examples if e.unlabelled), None):
        raise InputError(f"{settings.data}, example {unlabelled.id!r} has no boxes, which EAR needs. Try RemoteZero.")
    if shared := overlap(examples):
        print(shared)
    for name, split in {"train": data.train, "val": data.val, "test": data.test}.items():
        if not any(example.entities for example in split):
            raise InputError(
                f"{settings.data or path} gives no {name} example with a target. Add more images to that split."
            )
    return data


def is_nwpu(settings: Settings) -> bool:
    return Path(settings.data).is_dir() if settings.data else settings.download and not settings.generated


def labelled_nwpu(settings: Settings, notes: Notes) -> tuple[Path, list[LabelledImage], str]:
    """The set's folder, its images, and a digest of their pixels and labels."""
    root = Path(settings.data) if settings.data else fetch_nwpu()
    try:
        images = read_nwpu(root, notes)
    except InputError as error:
        raise InputError(f"{error}\nFor another format, make an examples file with `georeason data`.") from None
    return root, images, digest([(file_digest(image.path), image.labels) for image in images])


def _source(
    settings: Settings, images: Path, line: ProductionLine | None
) -> tuple[dict[str, Any], Callable[[], tuple[Sequence[Example], Notes]]]:
    """What the examples depend on, and how to make them."""
    notes, absent = Notes(), settings.named("absent_share") if settings.absent_share else {}
    if absent and (has_sources(settings) or Path(settings.data).is_file()):
        raise InputError(f"absent_share needs every object's label, which {settings.data} lacks. See docs/imagery.md.")
    if has_sources(settings):
        line = line or ProductionLine(settings)
        return line.inputs(), line.finish
    if not settings.data and settings.generated:
        sizes = settings.split_sizes
        reasoned = round(settings.reasoning_share * settings.train_examples)
        inputs = {"sizes": sizes, "with_reasoning": reasoned} | absent
        return inputs, lambda: (generate_examples(images, sizes, reasoned, **absent), notes)
    if is_nwpu(settings):
        _, labelled, content = labelled_nwpu(settings, notes)
        inputs = settings.named("data", "chips", "held_out_chips", "reasoning_share") | {"content": content} | absent
        chips = settings.chips, settings.held_out_chips
        return inputs, lambda: (build_examples(labelled, images, *chips, settings.reasoning_share, **absent), notes)
    examples = read_examples(source := Path(settings.data))
    check_images(examples, source)
    return {"data": settings.data, "content": file_digest(source)}, lambda: (examples, notes)
