"""Writing a profile's tables, figures and page, each with what it was measured on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from georeason.data.answers import Entity
from georeason.data.examples import Example, Prediction
from georeason.data.images import open_image
from georeason.ear.failures import breakdown_tally, failure_tally
from georeason.ear.results import LENIENT, STAGES, Results, across_seeds, belonging, finished_runs, only_other_methods
from georeason.ear.tables import ablation, controls, details, lenient, name_in_paper, reported, seeds, table2, tallied
from georeason.evaluation.figures import spread, write_figure
from georeason.evaluation.markup import markdown_text
from georeason.evaluation.page import Answer, note_origin, render_page
from georeason.evaluation.tables import Table, write_table
from georeason.pipeline.ear import present_code
from georeason.pipeline.sources import source_name
from georeason.pipeline.stored import stored_data, tested_on
from georeason.runs.comparing import other_code
from georeason.runs.folders import Run, run_name
from georeason.runs.splits import Data, Splits
from georeason.runs.stages import runs_so_far
from georeason.settings import ABLATION_TABLES, RANDOM, Settings
from georeason.support.errors import InputError
from georeason.support.files import write_text

ANSWERS = 6
ABLATED = {"table3": "with and without each stage", "table4": "with and without each reward"}


@dataclass(frozen=True)
class Report:
    """Writes a notebook's tables and figures into the profile's folder, and returns them to be shown."""

    settings: Settings
    data: Splits[Any]
    model: str = ""  # in place of the backbone's name
    runs: Sequence[Run] | None = None  # that are shown, if they are not this process's stages

    @property
    def origin(self) -> str:
        """What was measured, so that nobody takes it for the paper's."""
        return self._origin(self._runs())

    def table(self, table: pd.DataFrame, name: str, title: str, note: str = "") -> Table:
        folder, runs = self.settings.folder / "tables", self._runs()
        note_origin(folder / f"{name}.csv", runs)
        return write_table(table, folder, name, f"{title}. {self._origin(runs)}.{note}")

    def figure(self, figure: Figure, name: str) -> Figure:
        """The files have no title or origin in the picture. The figure that a notebook shows has both."""
        origin = self._origin(runs := self._runs())
        report_figure(figure, self.settings.folder, name, origin, runs)
        figure.supxlabel(origin, fontsize=8, color="grey", parse_math=False)
        return figure

    def _origin(self, runs: Sequence[Run]) -> str:
        settings = self.settings
        parts = [origin_of(settings.model_dump(), self.data.path, self.model), f"seed {settings.seed}"]
        parts += [f"{name} {value}" for name in ("variant", "ablation") if (value := getattr(settings, name))]
        return ", ".join([*parts, "your own method"] if any(run.inputs.get("rewards") for run in runs) else parts)

    def _runs(self) -> list[Run]:
        runs = runs_so_far() if self.runs is None else self.runs
        return [run for run in runs if run.finished and run.folder.is_relative_to(self.settings.folder)]


def origin_of(settings: Mapping[str, Any], examples: Path, model: str = "") -> str:
    """The profile if there is one, the model, and the data."""
    made = Run(examples.parent)
    source = source_name(made.record["settings"] if made.begun else settings, made.folder)
    model = (model or settings["backbone"]) + " (tiny random stand-ins)" * settings["checkpoint"].startswith(RANDOM)
    return (f"Profile {settings['profile']}, model" if settings["profile"] else "Model") + f" {model}, data {source}"


def report_figure(figure: Figure, profile: Path, name: str, origin: str, runs: Sequence[Run]) -> None:
    """Into a profile's figures/, with its caption as NAME.md."""
    note_origin((folder := profile / "figures") / f"{name}.png", runs)
    write_text(folder / f"{name}.md", f"{markdown_text(write_figure(figure, folder, name, origin))}\n")


def write_page(settings: Settings) -> Path:
    return render_page(settings.folder, _answers(settings))


def ear_results(settings: Settings) -> tuple[Data | None, Results]:
    """No data and no results if only other methods have run."""
    finished = [run for run in map(Run, settings.folder.glob("runs/*/*/")) if run.finished]
    if not finished:
        raise InputError(f"{settings.folder} has no finished run. Run notebooks 02 and 03 first, or 04, or 05.")
    if only_other_methods(run.folder for run in finished):
        return None, {}
    ours = [run for run in finished if run.folder.name.startswith(STAGES)]
    return (data := stored_data(settings, ours)), finished_runs(settings, data)


def write_tables(settings: Settings, results: Results, data: Data) -> dict[str, Table]:
    """Each of EAR's tables that has anything finished."""
    test, beside = data.test, "beside the figures reported by the EAR paper on ME-RSRG, which are not measured here"
    tables = {
        "table2": (table2(results, test), "Table 2: Acc@0.5 in percent, before training, after SFT and after EAR"),
        "details": (details(results, test), "All metrics and paired gains, in percent"),
        "controls": (controls(results, test), "Image-blind controls, in percent"),
        "breakdown": (tallied(results, test, breakdown_tally), "Mean Acc@0.5 by size, relation and number of objects"),
        "failures": (tallied(results, test, failure_tally), "What became of the true entities, in percent"),
    }
    if any(map(name_in_paper, results.values())):
        tables["reported"] = reported(results, test), f"Table 2: Acc@0.5 in percent, {beside}"
    for name, variants in ABLATION_TABLES.items():
        if begun := {backbone: runs for backbone, runs in results.items() if runs.keys() & {*variants} - {*STAGES}}:
            title = f"Table {name[-1]}: Acc@0.5 in percent, {ABLATED[name]}"
            tables[name] = ablation(results, test, variants), title
            tables[f"{name}_reported"] = reported(begun, test, variants), f"{title}, {beside}"
    merged = across_seeds(settings, data, results)
    if any(len(runs) > 1 for variants in merged.values() for runs in variants.values()):
        tables["seeds"] = seeds(merged, test), "Means in percent over every seed run with these settings"
    if len(both := lenient(results, test)):
        tables[LENIENT] = (
            both,
            "Acc@0.5 in percent of the baseline, and of the same answers with boxes read in any spelling",
        )
    optional = {"reported", "seeds", LENIENT, *ABLATION_TABLES, *(f"{name}_reported" for name in ABLATION_TABLES)}
    for name, suffix in product(optional - tables.keys(), ("csv", "md", "tex")):
        (settings.folder / "tables" / f"{name}.{suffix}").unlink(missing_ok=True)  # of another seed or other data
    runs = [run for found in results.values() for run in found.values()]
    report, note = Report(settings, data, ", ".join(results), runs), _code_note(runs)
    return {name: report.table(table, name, title, note) for name, (table, title) in tables.items()}


def _code_note(runs: Sequence[Run]) -> str:
    now = present_code()
    other = [run.name for run in runs if other_code(run.code, now)]
    return f" Made by other code than the library now has: {', '.join(other)}." if other else ""


def _answers(settings: Settings) -> dict[str, list[Answer]]:
    """Some answers of each method's last stage, for each backbone. An ablation's are not the method's."""
    answers, standard = {}, settings.model_copy(update={"ablation": ""})
    for backbone in sorted(settings.folder.glob("runs/*/")):
        ear, _ = belonging(standard, backbone)
        rounds = ["start", *(f"round{number + 1}" for number in range(len(list(backbone.glob("round*")))))]
        methods = (
            [ear[name] for name in STAGES if name in ear],
            _chain([Run(backbone / run_name(standard, name)) for name in rounds], "previous"),
            _chain([Run(backbone / run_name(standard, name)) for name in ("solver_sft", "tree_grpo")], "sft"),
        )
        for run in (stages[-1] for stages in methods if stages):
            if tested := tested_on(run):
                said = {prediction.id: prediction for prediction in run.predictions()}
                answers[run.name] = [_answer(run, example, said[example.id]) for example in spread(tested[1], ANSWERS)]
    return answers


def _answer(run: Run, example: Example, said: Prediction) -> Answer:
    """GeoSolver's problems may have their truth in `boxes` or `answers`."""
    images = [open_image(image, run.inputs.get("rendering")) for image in example.all_images]
    boxes = example.entities or [Entity(role="subject", box=box) for box in getattr(example, "boxes", ())]
    text = next(iter(getattr(example, "answers", ())), "none" if example.has_no_target else "")
    return Answer(example.query, images, boxes, text, said.entities, said.completion)


def _chain(runs: list[Run], link: str) -> list[Run]:
    """The first runs, for as long as each continues the one before."""
    chain: list[Run] = []
    for run in runs:
        if not run.finished or (chain and run.inputs[link] != chain[-1].key):
            break
        chain.append(run)
    return chain
