"""The rows of a CSV file, as spreadsheets really save them."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from georeason.errors import InputError
from georeason.files import read_text

Columns = Mapping[str, Sequence[str]]  # each one's spellings, without case or punctuation. An earlier one wins
IMAGE_COLUMN = ("imagepath", "image", "filename", "imagename", "file", "path", "imageid")
SEPARATORS = ",;\t|"
HEADER_WITHIN = 20  # lines


def rows(file: Path, wanted: Columns) -> Iterator[tuple[str, list[str]]]:
    """The cells of the `wanted` columns in each row below the header, with the row's place."""
    lines = io.StringIO(read_text(file)).readlines()
    try:
        first, separator, header = _header(file, lines, wanted)
        columns, reader = (
            _columns(header, wanted),
            csv.reader(lines[first:], delimiter=separator, skipinitialspace=True),
        )
        for row in reader:
            place, cells = f"{file}, line {first + reader.line_num}", [cell.strip() for cell in row]
            if any(cells[len(header) :]):
                raise InputError(f"{place} has more cells than the header. Quote any that holds {separator!r}.")
            if any(cells) and row != header:
                yield place, [cells[column] if column < len(cells) else "" for column in columns]
    except csv.Error as error:
        raise InputError(f"{file} is not valid CSV ({error}). Check its quotes.") from None


def _header(file: Path, lines: list[str], wanted: Columns) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:HEADER_WITHIN], 1):
        for separator in SEPARATORS:
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if len(_columns(header, wanted)) == len(wanted):
                return number, separator, header
    raise InputError(f"{file} has no header with the columns {', '.join(wanted)}. Add one.")


def _columns(header: list[str], wanted: Columns) -> list[int]:
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    found = ([names.index(name) for name in spellings if name in names] for spellings in wanted.values())
    return [columns[0] for columns in found if columns]
