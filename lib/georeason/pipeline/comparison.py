"""`compare`: what differs between some finished runs, their scores, and paired differences. It loads no model."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from georeason.data.examples import POINTING, Example
from georeason.data.images import image_digest
from georeason.evaluation.bootstrap import Rates
from georeason.evaluation.figures import draw_comparison, write_figure
from georeason.evaluation.layout import COMPARED
from georeason.evaluation.metrics import grounding_tally, resampled
from georeason.evaluation.tables import Table, write_table
from georeason.geosolver.report.search import Searched
from georeason.geosolver.tasks.metrics import task_rates
from georeason.geosolver.tasks.problems import as_problems
from georeason.pipeline.report import origin_of
from georeason.pipeline.stored import tested_on
from georeason.runs.comparing import what_differs
from georeason.runs.folders import FINISHED, Run
from georeason.support.errors import InputError
from georeason.support.files import digest

ONLY_IF_ASKED = ("obj_precision", "parse_rate")


class TestSplit(NamedTuple):
    path: Path
    examples: list[Example]
    content: str  # runs are paired if this is equal


@dataclass(frozen=True)
class Comparison:
    table: pd.DataFrame  # a row for each run and metric
    title: str
    origin: str

    def figure(self) -> Figure:
        return draw_comparison(self.table, self.title)

    def save(self, folder: Path | str, name: str = "comparison") -> None:
        """Write the table as NAME.csv, NAME.md and NAME.tex, and the plot as NAME.png and NAME.pdf."""
        write_figure(self.figure(), Path(folder), name, self.origin)
        write_table(self.table, Path(folder), name, self.caption)

    @property
    def caption(self) -> str:
        return f"{self.title}. {self.origin}."

    def __repr__(self) -> str:
        return str(Table(self.table, self.caption, "comparison"))

    def _repr_html_(self) -> str:
        return Table(self.table, self.caption, "comparison").html


def compare(*runs: Run | Path | str, metrics: Sequence[str] = ()) -> Comparison:
    """Each run's stored answers to its test split. Differences are from the first run, where the split is the same."""
    given = list(dict.fromkeys(Run(Path(run).expanduser().resolve()) for run in runs))
    if len(given) < 2:
        raise InputError("A comparison needs two different runs or more. Give folders such as runs/BACKBONE/ear.")
    tests = _test_splits(given)
    rates = [_rates(run, test) for run, test in zip(given, tests, strict=True)]
    if not rates[0]:
        raise InputError(f"{given[0].folder} has no labelled test example, so there is nothing to compare. Add some.")
    chosen = _chosen([metrics] if isinstance(metrics, str) else metrics, rates[0])
    differing, rows = what_differs(given), []
    for place, (name, run) in enumerate(zip(_names(given), given, strict=True)):
        for metric in chosen:
            ours, row = rates[place].get(metric), dict[str, Any](run=name, metric=metric)
            row |= {setting: values[place] for setting, values in differing.items()}
            row |= asdict(ours.estimate) if ours else {}
            if ours and place and tests[place].content == tests[0].content:
                gain = (ours - rates[0][metric]).estimate
                row |= {"difference": gain.value, "difference_low": gain.ci_low, "difference_high": gain.ci_high}
            rows.append(row | {"validation": _validation(run) if metric in ("mean", "all") else None})
    kinds = dict.fromkeys(COMPARED[1:], float) | {"n": "Int64"}
    table = pd.DataFrame(rows, columns=["run", *differing, *COMPARED]).astype(kinds)
    title = f"Test scores in percent, by {' and '.join(differing)}" if differing else "Test scores in percent"
    origins = (origin_of(run.record["settings"], test.path) for run, test in zip(given, tests, strict=True))
    return Comparison(table, title, "; ".join(dict.fromkeys(origins)))


def _test_splits(runs: Iterable[Run]) -> list[TestSplit]:
    """Each set of examples is read once."""
    known, found = dict[str, TestSplit](), []
    for run in runs:
        if not (run.record and run.finished):
            raise InputError(f"{run.folder} has not finished. Run its stage again: it resumes.")
        answering = _generator(run)
        if not (answering.folder / "predictions.jsonl").exists():
            raise InputError(f"{run.folder} holds no answers to a test split. Give a run such as runs/BACKBONE/ear.")
        if (data := run.inputs["data"]) not in known:
            if not (tested := tested_on(answering)):
                raise InputError(f"The examples that {run.folder} was tested on are gone or changed. Put them back.")
            content = digest([(e.id, e.query, e.entities, *map(image_digest, e.all_images)) for e in tested[1]])
            known[data] = TestSplit(*tested, content)
        found.append(known[data])
    return found


def _generator(run: Run) -> Run:
    """For a search, the run whose answers it searched among. For any other run, itself."""
    key, others = run.inputs.get("generator"), (Run(path.parent) for path in run.folder.parent.rglob(FINISHED))
    return next((other for other in others if other.key == key), run) if key else run


def _rates(run: Run, test: TestSplit) -> dict[str, Rates]:
    """A search has the mean over tasks for each strategy."""
    if "search_val_images" in run.inputs:
        raise InputError(f"{run.folder} holds validation figures alone. Give a run such as search or search_look.")
    if "generator" in run.inputs:
        searched = Searched(run, as_problems(test.examples, test.path))
        return {name: searched.result(name, searched.budget).metric["all"] for name in searched.names}
    if any(example.task not in POINTING for example in test.examples):
        return task_rates(as_problems(test.examples, test.path), run.predictions())
    if any(example.task == "multi_entity" for example in test.examples):
        return resampled(test.examples, run.predictions())
    return resampled(test.examples, run.predictions(), grounding_tally)


def _chosen(asked: Sequence[str], rates: dict[str, Rates]) -> list[str]:
    if unknown := [name for name in asked if name not in rates]:
        raise InputError(f"The first run has no metric {unknown[0]!r}. Choose from: {', '.join(rates)}.")
    return list(dict.fromkeys(asked)) or [name for name in rates if name not in ONLY_IF_ASKED]


def _names(runs: Sequence[Run]) -> list[str]:
    """Their paths, from the folder that holds them all."""
    above = os.path.commonpath([run.folder.parent for run in runs])
    return [run.folder.relative_to(above).as_posix() for run in runs]


def _validation(run: Run) -> float | None:
    """Of the checkpoint that was kept."""
    return max((entry["eval_mean"] for entry in run.log if "eval_mean" in entry), default=None)
