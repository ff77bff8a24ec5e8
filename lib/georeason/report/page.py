"""One self-contained HTML page of all that a profile has finished. The template escapes every value."""

import base64
import csv
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from georeason.files import write_text
from georeason.pipeline.runs import Run
from georeason.pipeline.stored import tested_on
from georeason.report.figures import spread
from georeason.settings import Settings

PAGE = "report.html"
FIRST = ("table2", "table3", "table4", "remotezero", "geosolver", "search")
ANSWERS = 6


def write_page(settings: Settings) -> Path:
    folder = settings.folder
    tables = sorted(folder.glob("tables/[!.]*.csv"), key=lambda path: ((*FIRST, path.stem).index(path.stem), path.stem))
    figures = {
        path.stem: base64.b64encode(path.read_bytes()).decode() for path in sorted(folder.glob("figures/[!.]*.png"))
    }
    runs = {"/".join(path.parts[-2:]): Run(path) for path in sorted(folder.glob("runs/*/*/")) if Run(path).finished}
    template = Environment(loader=PackageLoader(__package__, ""), autoescape=True).get_template("page.html.jinja")
    parts = {"tables": list(map(_table, tables)), "figures": figures, "answers": _answers(runs), "runs": runs}
    write_text(folder / PAGE, template.render(profile=settings.profile, **parts))
    return folder / PAGE


def _table(path: Path) -> dict[str, Any]:
    with path.open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    titled = path.with_suffix(".md")
    caption = re.sub(r"\\(.)", r"\1", titled.read_text("utf-8").partition("\n")[0]) if titled.exists() else ""
    return {"name": path.stem, "caption": caption, "header": header, "rows": rows}


def _answers(runs: dict[str, Run]) -> dict[str, list[tuple[str, str]]]:
    """Queries and completions of each backbone's latest run on each set of data."""
    latest = {
        (run.folder.parent, run.record["inputs"]["data"]): (name, run)
        for name, run in sorted(runs.items(), key=lambda item: item[1].folder.stat().st_mtime)
        if (run.folder / "predictions.jsonl").exists()
    }
    answers = {}
    for name, run in latest.values():
        if tested := tested_on(run):
            said = {prediction.id: prediction.completion for prediction in run.predictions()}
            answers[name] = [(example.query, said[example.id]) for example in spread(tested[1], ANSWERS)]
    return answers
