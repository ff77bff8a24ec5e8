"""One self-contained HTML page of all that a profile has finished. The template escapes every value."""

import base64
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from PIL import Image

from georeason.data.answers import COLOURS, Entity
from georeason.evaluation.findings import findings
from georeason.evaluation.layout import lay_out
from georeason.evaluation.markup import as_html, legend
from georeason.evaluation.names import label, terms_in
from georeason.evaluation.tables import read_table
from georeason.runs.folders import FINISHED, Run
from georeason.support.batching import grouped
from georeason.support.files import read_json, write_json, write_text

PAGE = "report.html"
MAIN = ("table2", "table3", "table4", "remotezero", "geosolver", "search")  # open, as sweeps are; the rest is folded
NEXT = ("reported", "lenient", "details", "remotezero_gains", "alignment", "search_gains")
PICTURE_SIDE = 640
PHONE_COLUMNS = 3


@dataclass(frozen=True)
class Answer:
    """A test example, with what a run answered."""

    query: str
    images: Sequence[Image.Image]  # the boxes are in the last
    true_boxes: Sequence[Entity]
    true_text: str
    boxes: Sequence[Entity]
    completion: str


def note_origin(output: Path, runs: Iterable[Run]) -> None:
    """Record the runs that a file in tables/ or figures/ shows, so that the page can tell when one is replaced."""
    profile = output.parents[1]
    shown = (run for run in runs if run.folder.is_relative_to(profile))
    write_json(_origin_file(output), {run.folder.relative_to(profile).as_posix(): run.key for run in shown})


def render_page(folder: Path, answers: Mapping[str, Sequence[Answer]]) -> Path:
    """`folder` is a profile's. `answers` are by run."""
    tables = [_table(path) for path in sorted(folder.glob("tables/[!.]*.csv"), key=_place)]
    figures = [
        _about(path) | {"image": base64.b64encode(path.read_bytes()).decode()}
        for path in sorted(folder.glob("figures/[!.]*.png"), key=_place)
    ]
    runs = [run for run in map(Run, sorted(folder.glob("runs/*/*/"))) if run.finished]
    made = grouped((run for run in runs if "shared_with" not in run.record), lambda run: run.folder.parent.name)
    stages = {model: list(map(_stage, sorted(ours, key=_finished_at))) for model, ours in made.items()}
    terms = terms_in(" ".join(map(str, [stages, *tables])))
    template = Environment(loader=PackageLoader(__package__, ""), autoescape=True).get_template("page.html.jinja")
    parts = {"tables": tables, "figures": figures, "answers": answers, "runs": runs, "stages": stages, "terms": terms}
    write_text(folder / PAGE, template.render(profile=folder.name, colours=COLOURS, jpeg=_jpeg, **parts))
    return folder / PAGE


def _place(output: Path) -> tuple[int, str]:
    order = (*MAIN, *NEXT, output.stem)
    return -1 if output.stem.startswith("sweep-") else order.index(output.stem), output.stem


def _table(path: Path) -> dict[str, Any]:
    grids = lay_out(table := read_table(path), path.stem)
    method, found = findings(path.stem, table)
    strips = [strip for grid in grids for strip in grid.in_strips(PHONE_COLUMNS)]
    narrow = as_html(strips) if len(strips) > len(grids) else ""
    shown = {"html": as_html(grids), "narrow": narrow, "legend": legend(grids)}
    return _about(path) | shown | {"open": _place(path)[0] < len(MAIN), "method": method, "findings": found}


def _about(output: Path) -> dict[str, Any]:
    """A caption is the first line of the Markdown file: a title, and then what it was measured on."""
    titled = output.with_suffix(".md")
    caption = re.sub(r"\\(.)", r"\1", titled.read_text("utf-8").partition("\n")[0]) if titled.exists() else ""
    title, *origin = re.split(r"(?:^| )(?=Profile \S+, model )", caption, maxsplit=1)
    return {"name": output.stem, "title": title, "origin": "".join(origin), "replaced": _replaced_runs(output)}


def _jpeg(image: Image.Image) -> str:
    small, file = image.convert("RGB"), io.BytesIO()
    small.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    small.save(file, "JPEG", quality=90)
    return base64.b64encode(file.getvalue()).decode()


def _stage(run: Run) -> str:
    stage, _, variant = run.folder.name.partition("-")
    log = run.log
    steps = max((entry.get("step", 0) for entry in log), default=0)
    notes = ", ".join(filter(None, [variant, f"{steps:,} update{'s' if steps > 1 else ''}" if steps else ""]))
    return f"{label(stage)} ({notes})" if notes else label(stage)


def _finished_at(run: Run) -> float:
    return (run.folder / FINISHED).stat().st_mtime


def _replaced_runs(output: Path) -> list[str]:
    keys = read_json(_origin_file(output)) if _origin_file(output).exists() else {}
    runs = {name: Run(output.parents[1] / name) for name in keys}
    return [name for name, run in runs.items() if not run.finished or run.key != keys[name]]


def _origin_file(output: Path) -> Path:
    return output.with_name(f".{output.stem}.runs.json")
