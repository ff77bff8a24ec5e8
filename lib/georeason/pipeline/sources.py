"""Which data the settings mean, and making a data stage from it once. EAR, RemoteZero and GeoSolver share this."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from georeason.data.examples import Example, write_records
from georeason.data.labels import LabelledImage
from georeason.data.notes import Notes
from georeason.data.readers.archives import is_archive
from georeason.data.readers.downloads import fetch, unpacked
from georeason.data.readers.folders import find_files
from georeason.data.readers.releases import Release, checked_name
from georeason.demo.nwpu import NWPU, read_nwpu
from georeason.evaluation.tables import write_notes
from georeason.runs.content import files_content
from georeason.runs.folders import Run
from georeason.runs.stages import Stage
from georeason.settings.combined import Settings
from georeason.settings.configs import Machine, SourceConfig
from georeason.support import distributed
from georeason.support.errors import InputError
from georeason.support.files import digest, file_digest, read_json, write_json

C = TypeVar("C", bound=SourceConfig)
GENERATED = "generated scenes"
EXAMPLES, SOURCE = "examples.jsonl", "source.json"
CHOICES = (
    "Give an examples file (docs/data.md), the archive or folder of a released set (docs/datasets.md), or a folder "
    "with the folders rsvg-hr, dior-rsvg or opt-rsvg to build a new set from (docs/production.md)."
)
Make = Callable[[], tuple[Sequence[Example], str]]  # gives the examples, and what tables call them
Source = tuple[dict[str, Any], Make]  # first, all that the examples depend on beside the stage's configuration


class Nwpu(NamedTuple):
    folder: Path
    images: list[LabelledImage]
    inputs: dict[str, Any]  # their pixels, labels and places
    name: str


def missing_data(settings: Settings) -> str | None:
    """What is wrong with the `data` setting and where to get data, if anything is."""
    if settings.data:
        return None if Path(settings.data).exists() else f"DATA={settings.data} does not exist. {CHOICES}"
    if settings.generated or settings.download or settings.paper_data:
        return None
    return f"The {settings.profile} profile needs DATA. {CHOICES}"


def uses(settings: SourceConfig, release: Release) -> bool:
    """Whether `data` is a copy of this set or, if it is empty, whether the profile fetches the set."""
    if settings.data:
        return release.is_at(Path(settings.data))
    if settings.generated:
        return False
    return release is NWPU if settings.download else settings.paper_data and release is not NWPU


def is_nwpu(settings: SourceConfig) -> bool:
    return uses(settings, NWPU)


def is_generated(settings: SourceConfig) -> bool:
    return settings.generated and not settings.data


def is_examples_file(settings: SourceConfig) -> bool:
    return Path(settings.data).is_file() and not is_archive(Path(settings.data))


def release_folder(settings: SourceConfig, release: Release) -> Path:
    return unpacked(Path(settings.data)) if settings.data else fetch(release)


def generated(make: Callable[[], Sequence[Example]]) -> Source:
    return {}, lambda: (make(), GENERATED)


def released(settings: SourceConfig, release: Release, read: Callable[..., Any], notes: Notes) -> Source:
    """The user's copy of a paper's set, or one that is fetched."""
    folder = release_folder(settings, release)
    path, fetched = Path(settings.data or folder), not settings.data
    return {"files": files_content(find_files(folder, ""))}, lambda: read(path, notes, fetched=fetched)


def labelled_nwpu(settings: SourceConfig, notes: Notes) -> Nwpu:
    images = read_nwpu(folder := release_folder(settings, NWPU), notes)
    name = checked_name(NWPU, [len(images)], Path(settings.data or folder), fetched=not settings.data)
    content = digest([(file_digest(image.path), image.labels) for image in images])
    return Nwpu(folder, images, {"content": content, "images": files_content(image.path for image in images)}, name)


def data_stage(settings: Settings, name: str, config: C, source: Callable[[C, Path, Notes], Source]) -> Path:
    """OUT/PROFILE/NAME/examples.jsonl, made once. `source` is given `config`, a folder for images, and the notes."""
    if problem := missing_data(settings):
        raise InputError(problem)
    folder, notes = settings.folder / name, Notes()
    if Path(settings.data).is_relative_to(folder.resolve()):
        raise InputError(f"DATA={settings.data} lies in {folder}, which this run writes. Choose another OUT.")
    inputs, make = source(config, folder / "images", notes)
    Stage(folder, config, partial(_write, make, notes), inputs).run(settings)
    return folder / EXAMPLES


def _write(make: Make, notes: Notes, run: Run, config: SourceConfig, _: Machine) -> None:
    def write() -> None:
        examples, name = make()
        write_notes(notes, account := run.folder / "notes.csv")
        if not examples:
            raise InputError(f"{config.data or name} gives no example. {account} says what was dropped, and why.")
        write_records(run.folder / EXAMPLES, examples)
        write_json(run.folder / SOURCE, {"data": config.data, "name": name})

    distributed.on_main_process(write)


def source_name(settings: Mapping[str, Any], folder: Path) -> str:
    """What to call the data of these settings, whose data stage is `folder`. It holds no path."""
    if not settings["data"] and settings["generated"]:
        return GENERATED
    if (folder / SOURCE).is_file() and (stored := read_json(folder / SOURCE))["data"] == settings["data"]:
        return stored["name"]
    return Path(settings["data"]).name or (NWPU.name if settings.get("download") else "the paper's released set")
