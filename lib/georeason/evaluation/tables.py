"""A table as CSV, Markdown and LaTeX. Names stay text in each, and a missing value shows as missing."""

import html
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import pandas as pd

from georeason.data.notes import Note, Notes
from georeason.evaluation.bootstrap import Estimate
from georeason.evaluation.layout import COMPARED, LONG_FORM, MISSING, Grid, as_it_is, lay_out
from georeason.evaluation.markup import as_html, as_latex, as_markdown, as_text, markdown_text
from georeason.support.errors import InputError
from georeason.support.files import write_text

TABLE_MARK = "georeason_table"  # on a notebook's outputs, so that make can print its tables
NAMING = ("backbone", "model", "stage", "variant", "task", "metric")  # text, even where it looks like a number


class Table(str):
    """Text for a terminal, which a notebook shows as a real table. One with a `name`, or in long form, is laid out."""

    caption: str
    grids: list[Grid]

    def __new__(cls, table: pd.DataFrame, caption: str = "", name: str = "") -> Self:
        grids = lay_out(table, name) if name or list(table) == LONG_FORM else [as_it_is(table)]
        self = super().__new__(cls, f"{caption}\n\n{as_text(grids)}\n".lstrip())
        self.caption, self.grids = caption, grids
        return self

    @property
    def html(self) -> str:
        return f'<p class="tex2jax_ignore mathjax_ignore">{html.escape(self.caption)}</p>\n{as_html(self.grids)}'

    def __repr__(self) -> str:
        return str(self)

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, str], dict[str, bool]]:
        return {"text/html": self.html}, {TABLE_MARK: True}


def write_table(table: pd.DataFrame, folder: Path, name: str, caption: str) -> Table:
    """Write NAME.csv for programs, and NAME.md and NAME.tex for people."""
    shown = Table(table, caption, name)
    write_csv(table, folder / f"{name}.csv")
    write_text(folder / f"{name}.md", f"{markdown_text(caption)}\n\n{as_markdown(shown.grids)}\n")
    write_text(folder / f"{name}.tex", as_latex(shown.grids, caption, name))
    return shown


def read_table(path: Path) -> pd.DataFrame:
    """What `write_table` wrote. In a comparison, the values of settings stay as they were typed."""
    try:
        table = pd.read_csv(path, dtype=str, keep_default_na=False, na_values=[""])
    except ValueError as error:
        raise InputError(f"{path} is not a table ({error}). Move it out of that folder.") from None
    for name in COMPARED if {"run", *COMPARED} <= set(table) else list(table):
        with suppress(ValueError):
            whole = table[name].notna().any() and table[name].dropna().str.isdigit().all()
            table[name] = table[name] if name in NAMING else table[name].astype("Int64" if whole else float)
    return table


def long_form(rows: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    """The columns of every table but Table 2 and those that stand beside the paper's."""
    table = pd.DataFrame(list(rows), columns=LONG_FORM)
    return table.astype({"ci_low": float, "ci_high": float, "n": "Int64"})


def estimate_table(scores: Mapping[tuple[str, str], Mapping[str, Estimate | None]]) -> pd.DataFrame:
    """The long form of `Estimate`s by variant and task, then by metric. None gives an empty row."""
    return long_form(
        {"variant": variant, "task": task, "metric": metric} | (asdict(estimate) if estimate else {})
        for (variant, task), metrics in scores.items()
        for metric, estimate in metrics.items()
    )


def read_reported(module: str, name: str) -> pd.DataFrame:
    """A paper's figures, from a file beside this module. Its comments say where in the paper they stand."""
    return pd.read_csv(Path(module).with_name(name), comment="#")


def write_csv(table: pd.DataFrame, path: Path) -> None:
    write_text(path, _cells(table, _cell_text).to_csv(index=False, float_format="%.2f"))


def write_notes(notes: Notes, path: Path) -> None:
    """Print the counts, and write every note's reason and place."""
    if notes:
        write_csv(pd.DataFrame(notes, columns=Note._fields), path)
        print(f"{notes.summary()}\nEach is listed in {path}.")
    else:
        path.unlink(missing_ok=True)


def markdown_table(table: pd.DataFrame) -> str:
    """With its own rows and columns."""
    cells = _cells(table, markdown_text).astype(object).where(table.notna(), None)
    return cells.to_markdown(index=False, floatfmt=".1f", missingval=MISSING)


def _cells(table: pd.DataFrame, escape: Callable[[str], str]) -> pd.DataFrame:
    texts = table.select_dtypes(exclude=["number", "bool"])
    return table.assign(**{name: table[name].map(escape, na_action="ignore") for name in texts})


def _cell_text(value: str) -> str:
    """Keep a spreadsheet from reading a name as a formula."""
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
