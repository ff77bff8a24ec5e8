"""What to ask: an image or a folder with queries, or a file that pairs images with queries."""

import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from georeason.data.examples import Example, read_lines
from georeason.data.images import IMAGE_SUFFIXES
from georeason.data.labels import SPLITS
from georeason.data.readers.folders import Images, absolute, find_files, folded
from georeason.data.readers.sheets import IMAGE_COLUMN, rows
from georeason.grounding.outputs import is_drawn
from georeason.grounding.results import Question
from georeason.settings.loading import validated
from georeason.support.errors import InputError
from georeason.support.files import numbered_lines

SHEETS, LINES, WORKBOOKS = (".csv", ".tsv", ".txt"), (".jsonl", ".json"), (".xlsx", ".xls", ".ods", ".numbers")
COLUMNS = {"image": IMAGE_COLUMN, "query": ("query", "question", "expression", "text", "prompt")}
OPTIONAL = {
    "id": ("id", "queryid", "questionid"),
    "split": ("split", "subset"),
    "task": ("task",),
    "earlier": ("earlierimage", "earlierimages", "imagebefore", "beforeimage"),
}


def questions(source: Path, queries: Sequence[str] = (), pictures: Path | None = None) -> list[Question]:
    """`pictures` is where this job draws. It may lie inside the folder, whose earlier pictures are then passed over."""
    if not source.exists():
        raise InputError(f"{source} does not exist. Give an image, a folder of images, or a file of queries.")
    if source.suffix.lower() in WORKBOOKS:
        raise InputError(f"{source} is a workbook. Save its sheet as CSV, and give that.")
    if source.suffix.lower() in (*SHEETS, *LINES) and source.is_file():
        if queries:
            raise InputError(f"{source} has its own queries. Leave out the other, or give an image.")
        found = list(_listed(source))
    elif not queries or not all(query.strip() for query in queries):
        raise InputError(f"Say what to find in {source}: give a query, or a file of them with --queries.")
    else:
        found = [
            checked_question(f"Query {n}", id=name + f"#{n}" * (len(queries) > 1), image=image, query=query.strip())
            for name, image in _images(source, pictures).items()
            for n, query in enumerate(queries, 1)
        ]
    if not found:
        raise InputError(f"{source} holds no {'image' if source.is_dir() else 'query'}. Check the path.")
    return found


def unlabelled_examples(source: Path | str, queries: Sequence[str] = ()) -> list[Example]:
    """Training examples without boxes, for RemoteZero: each query about each image of a folder, or a sheet's rows."""
    asked = questions(Path(source).expanduser(), [queries] if isinstance(queries, str) else queries)
    fields = (
        q.model_dump(include={"id", "image", "earlier_images", "query"}) | {"split": q.split or "train"} for q in asked
    )
    return [Example.model_validate(row | {"task": "grounding"}) for row in fields]


def in_split(source: Path, asked: Sequence[Question], split: str) -> list[Question]:
    if odd := next((question for question in asked if question.split not in ("", *SPLITS)), None):
        raise InputError(f"{source}: the split of query {odd.id!r} is {odd.split!r}. Write train, val or test.")
    if not (chosen := [question for question in asked if question.split == split]):
        raise InputError(f"{source} has no query whose split is {split}. Choose another --split.")
    return chosen


def checked_question(place: str, **fields: object) -> Question:
    return validated(Question, fields, f"{place}:", "docs/imagery.md")


def query_list(file: Path) -> list[str]:
    """One on each line. A spreadsheet adds empty cells and quotes to a column, and a person a heading."""
    lines = (_as_typed(line).strip(",; ") for _, line in numbered_lines(file))
    queries = [line[1:-1].replace('""', '"') if _is_quoted(line) else line for line in lines if line]
    if queries and queries[0].lower().rstrip(":") in (*COLUMNS["query"], "queries", "questions"):
        del queries[0]
    if not queries:
        raise InputError(f"{file} holds no query. Write one on each line.")
    return queries


def _as_typed(text: str) -> str:
    """With plain single spaces, and each accent joined to its letter, since a tokenizer tells those apart."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _is_quoted(line: str) -> bool:
    return line[0] == line[-1] == '"' and '"' not in line[1:-1].replace('""', "")


def _images(source: Path, pictures: Path | None) -> dict[str, Path]:
    """By their names in the results."""
    if not source.is_dir():
        return {source.name: source}
    return {
        image.relative_to(source).as_posix(): image
        for image in find_files(source, *IMAGE_SUFFIXES)
        if not (pictures and image.resolve().is_relative_to(pictures.resolve()) and is_drawn(image))
    }


def _listed(file: Path) -> Iterator[Question]:
    """Those without an id are numbered. Images are absolute, or relative to the file."""
    listed = read_lines(file, Question) if file.suffix.lower() in LINES else _sheet(file)
    numbers, images = dict[str, int](), Images(file)
    for number, asked in enumerate(listed, 1):
        name = asked.id or str(number)
        if numbers.setdefault(name, number) != number:
            raise InputError(f"{file}: queries {numbers[name]} and {number} both have the id {name!r}. Rename one.")
        *earlier, image = (_located(str(path), file, images) for path in asked.all_images)
        yield asked.model_copy(update={"id": name, "image": image, "earlier_images": tuple(earlier)})


def _located(name: str, file: Path, images: Images) -> Path:
    """The slashes, letter case and accents may be as Windows or a Mac writes them. The folder must be the same."""
    if (file.parent / name).exists():
        return file.parent / name
    meant, found = file.parent / name.replace("\\", "/"), images.look_up(name, file)
    return found if found and folded(str(found)) == folded(str(absolute(meant))) else meant


def _sheet(file: Path) -> Iterator[Question]:
    for place, (image, query, name, split, task, earlier) in rows(file, COLUMNS, OPTIONAL):
        if not (image and query):
            raise InputError(f"{place} has no {'query' if image else 'image'}. Fill it in, or remove the row.")
        task = task.lower() or "grounding"
        shown = {"image": image, "earlier_images": [earlier] if earlier else []}
        yield checked_question(place, id=name, query=_as_typed(query), split=split, task=task, **shown)
