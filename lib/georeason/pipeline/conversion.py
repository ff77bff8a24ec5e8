"""From a data set in any of `formats` to an examples file: `georeason data`, and `make_examples`."""

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from georeason.data.builders.examples import build_examples, why_no_examples
from georeason.data.chat import BoxFrame
from georeason.data.examples import Example, images_of, overlap, rendering_of, write_records
from georeason.data.north import north_up
from georeason.data.notes import Note, Notes
from georeason.data.overwrites import refuse_overwrite
from georeason.data.readers import masked, releases, rsvg
from georeason.data.readers.class_names import given_names
from georeason.data.readers.downloads import fetch, unpacked
from georeason.data.readers.entries import LabelOptions
from georeason.data.readers.folders import Images
from georeason.data.rendering import choose_rendering
from georeason.demo.nwpu import NWPU
from georeason.demo.wide_scenes import generate_wide_scenes
from georeason.evaluation.tables import write_notes
from georeason.geosolver.tasks import readers as problem_readers
from georeason.geosolver.tasks.chats import read_reasoned
from georeason.geosolver.tasks.posing import build_problems
from georeason.pipeline.formats import CHATS, DETECTION, FORMATS, GENERATED, VECTORS, XML, reader
from georeason.settings.configs import Config, Share
from georeason.settings.loading import validated
from georeason.support.errors import InputError
from georeason.support.files import cache_folder, digest


class Conversion(Config):
    """The options of `georeason data`, whose help explains them."""

    format: str
    path: Path | None
    out: Path
    force: bool = False
    images: Path | None = None
    class_property: str = ""
    class_name: str = ""
    names: tuple[str, ...] = ()
    ignore_sizes: bool = False
    split: Literal["test", "val", "new"] | None = None
    bands: tuple[int, ...] = ()
    nodata: float | None = Field(None, allow_inf_nan=True)
    chips: int = Field(0, ge=0)
    plain: bool = False
    tasks: bool = False
    reasoning_share: Share = 0.2
    absent_share: float = Field(0, ge=0, le=0.5)
    subset: int | None = Field(None, ge=1)
    tiles: int = Field(6, ge=1, le=64)
    scenes: int = Field(100, ge=1)
    frame: BoxFrame | None = None


def make_examples(
    format: str, path: Path | str | None = None, out: Path | str | None = None, **options: Any
) -> list[Example]:
    """Read a data set, write its examples to `out` or else to the cache folder, and return them.

    `options` are those of `georeason data`, such as `plain=True`. A released set needs no path.
    """
    if format.lower() not in FORMATS:
        raise InputError(f"Unknown format {format!r}. Choose from: {', '.join(FORMATS)}.")
    source = path and Path(path).expanduser()
    if out is None:
        key = digest(format, source and Path(source).resolve(), options)[:16]
        out, options = cache_folder() / "examples" / key / "examples.jsonl", options | {"force": True}
    options |= {"format": format.lower(), "path": source, "out": Path(out).expanduser()}
    job = validated(Conversion, options, "Bad option.", "`georeason data --help`")
    account, notes = _beside(job.out, "notes.csv"), Notes()
    _check_options(job)
    _check_outputs(job, account)
    examples, cause = (_from_labels if job.format in DETECTION else _read_examples)(job, notes)
    refuse_overwrite([job.out, account], images_of(examples))
    write_notes(notes, account)
    if not examples:
        raise InputError(f"{job.path or job.format} {cause}")
    write_records(job.out, examples)
    counts = ", ".join(f"{count:,} {split}" for split, count in sorted(Counter(e.split for e in examples).items()))
    print(f"Wrote {job.out}: {counts}, from {len({e.scene for e in examples}):,} scenes. {overlap(examples)}")
    if missing := sorted(image for image in images_of(examples) if not image.is_file()):
        print(f"{len(missing):,} of the images are not there yet, such as {missing[0]}. Training needs them.")
    return examples


def _beside(out: Path, name: str) -> Path:
    return out.with_name(f"{out.stem}-{name}")


def _check_options(job: Conversion) -> None:
    """An option that cannot act on the format is refused, and never ignored."""
    named = [name for name in DETECTION if name != "nwpu"]  # whose files name the classes
    if job.absent_share and (job.tasks or job.format not in (*DETECTION, GENERATED)):
        raise InputError("--absent-share needs detection labels or scenes, and does not go with --tasks. Leave it out.")
    if job.plain and job.reasoning_share and "reasoning_share" in job.model_fields_set:
        raise InputError("--plain examples have no reasoning. Leave --reasoning-share out.")
    if job.plain and job.tasks:
        raise InputError("--plain and --tasks are two kinds of examples. Choose one.")
    if job.class_name and (job.class_property or job.names):
        raise InputError("--class-name gives all objects one class. Leave it out, or --class-property and --names.")
    takers: dict[str, tuple[Any, Any]] = {
        "--chips": (job.chips, DETECTION),
        "--plain": (job.plain, DETECTION),
        "--split new": (job.split == "new", DETECTION),
        "--names": (job.names, named),
        "--class-name": (job.class_name, named),
        "--class-property": (job.class_property, (*XML, "coco", "csv", *VECTORS)),
        "--ignore-sizes": (job.ignore_sizes, (*XML, "coco", "labelme", "csv")),
        "--frame": (job.frame, CHATS),
        "--subset": (job.subset, ("geo-cot",)),
    }
    for option, (value, formats) in takers.items():
        if value and job.format not in formats:
            raise InputError(f"{option} does not go with {job.format}, only with {', '.join(formats)}. Leave it out.")


def _check_outputs(job: Conversion, account: Path) -> None:
    """What this command wrote into the data set's folder before is no input, and may be replaced."""
    given, outputs = [job.path, job.images, *map(Path, job.names)], [job.out, account]
    if job.path and job.out.suffix != ".jsonl":  # a class list, or a label file beside the one that was named
        given.append(Images(job.path).top)
    starts = {job.out: b'{"id":"', account: ",".join(Note._fields).encode()}
    refuse_overwrite(outputs, [path for path in given if path and path.is_file()])
    refuse_overwrite([path for path in outputs if not _is_ours(path, starts[path])], given)
    for path in outputs:
        if path.exists() and not job.force:
            raise InputError(f"{path} exists. Choose another --out, or add --force to replace it.")


def _is_ours(path: Path, start: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        line = file.readline(2**20)
    return line.startswith(start) and (path.suffix == ".csv" or (b'"entities":' in line and b'"messages"' not in line))


def _from_labels(job: Conversion, notes: Notes) -> tuple[list[Any], str]:
    """The examples, and the cause if there are none."""
    options = LabelOptions(job.images, job.class_property, job.class_name, given_names(job.names), job.ignore_sizes)
    if job.format == "nwpu":
        images = _read(reader("nwpu"), job, notes)
    else:
        images = reader(job.format)(_path(job), notes, options)
    refuse_overwrite([job.out], (image.path for image in images))
    print(f"Read {len(images):,} images and {sum(len(image.labels) for image in images):,} boxes.")
    if job.split:
        images = [replace(image, split=None if job.split == "new" else job.split) for image in images]
    images = north_up(images, _beside(job.out, "north-up"))
    rendering = choose_rendering([image.path for image in images], job.bands, job.nodata)
    folder, reading = _beside(job.out, "chips"), dict[str, Any](rendering=rendering, notes=notes)
    examples: list[Any]
    if job.tasks:
        examples = build_problems(images, folder, job.chips, **reading)
    else:
        shares = 0 if job.plain else job.reasoning_share, job.absent_share
        examples = build_examples(images, folder, job.chips, 0, *shares, plain=job.plain, **reading)
    return _updated(examples, rendering=rendering), why_no_examples(images, job.chips, job.plain)


def _read_examples(job: Conversion, notes: Notes) -> tuple[list[Any], str]:
    if job.format == GENERATED:
        sizes: Any = {"val": job.scenes, "test": job.scenes}
        examples = generate_wide_scenes(_beside(job.out, "images"), sizes, job.tiles, job.absent_share)
    else:
        examples = _read(read_reasoned if job.tasks and job.format in CHATS else reader(job.format), job, notes)
    rendering = rendering_of(examples, job.bands, job.nodata) if job.bands or job.nodata is not None else None
    return _updated(examples, split=job.split, rendering=rendering), "holds no usable example."


def _read(read: Callable[..., Any], job: Conversion, notes: Notes) -> list[Any]:
    keywords = {name: value for name in ("images", "frame", "subset") if (value := getattr(job, name)) is not None}
    if unknown := sorted(keywords.keys() - inspect.signature(read).parameters.keys()):
        raise InputError(f"--{unknown[0]} does not go with {job.format}. Leave it out.")
    return list(read(_path(job), notes, **keywords))


def _path(job: Conversion) -> Path:
    """A released set is fetched if no path is given, and an archive is unpacked."""
    released = releases.FORMATS | {"nwpu": NWPU}
    if not job.path and job.format not in released:
        where = rsvg.WHERE | masked.WHERE | problem_readers.WHERE
        raise InputError(f"Give the path of the data set. {where.get(job.format, '')}")
    path = job.path or fetch(released[job.format])
    return unpacked(path) if path.is_file() else path


def _updated(examples: list[Any], **fields: Any) -> list[Any]:
    given = {name: value for name, value in fields.items() if value}
    return [example.model_copy(update=given) for example in examples] if given else examples
