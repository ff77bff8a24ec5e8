"""What to ask: an image or a folder with queries, or a file that pairs images with queries."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from georeason.data.examples import read_lines
from georeason.data.readers.folders import IMAGE_SUFFIXES, find_files
from georeason.data.readers.sheets import IMAGE_COLUMN, rows
from georeason.errors import InputError
from georeason.grounding.results import Question

SHEETS, LINES = (".csv", ".tsv"), (".jsonl", ".json")
COLUMNS = {"image": IMAGE_COLUMN, "query": ("query", "question", "expression", "text", "prompt")}


def questions(source: Path, queries: Sequence[str] = (), skip: Path | None = None) -> list[Question]:
    """`skip` is where pictures are written, which may lie inside the folder."""
    if not source.exists():
        raise InputError(f"{source} does not exist. Give an image, a folder of images, or a file of queries.")
    if source.suffix.lower() in (*SHEETS, *LINES) and source.is_file():
        if queries:
            raise InputError(f"{source} has its own queries. Leave out the other, or give an image.")
        found = list(_listed(source))
    elif not queries or not all(query.strip() for query in queries):
        raise InputError(f"Say what to find in {source}: give a query, or a file of them with --queries.")
    else:
        skip = skip if source.is_dir() else None
        images = [p for p in find_files(source, *IMAGE_SUFFIXES) if not (skip and p.resolve().is_relative_to(skip))]
        found = [
            Question(id=f"{name}{f'#{number}' if len(queries) > 1 else ''}", image=image, query=query.strip())
            for image in images
            for name in [image.relative_to(source if source.is_dir() else source.parent).as_posix()]
            for number, query in enumerate(queries, 1)
        ]
    if not found:
        raise InputError(f"{source} holds no {'image' if source.is_dir() else 'query'}. Check the path.")
    return found


def _listed(file: Path) -> Iterator[Question]:
    """Those without an id are numbered. Images are absolute, or relative to the file."""
    listed = read_lines(file, Question) if file.suffix.lower() in LINES else _sheet(file)
    for number, own in enumerate(listed, 1):
        yield own.model_copy(update={"id": own.id or str(number), "image": file.parent / own.image})


def _sheet(file: Path) -> Iterator[Question]:
    for place, (image, query) in rows(file, COLUMNS):
        if not (image and query):
            raise InputError(f"{place} has no {'query' if image else 'image'}. Fill it in, or remove the row.")
        yield Question(image=Path(image.replace("\\", "/")), query=" ".join(query.split()))  # no-break spaces too
