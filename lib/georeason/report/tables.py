"""Table 2 and its companions, from finished runs, as CSV, Markdown and LaTeX."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any

import pandas as pd

from georeason.data.examples import Example
from georeason.errors import InputError
from georeason.files import write_text
from georeason.metrics import Estimate, difference, measure
from georeason.pipeline.data import Data
from georeason.pipeline.runs import Run, run_folder
from georeason.settings import Settings

STAGES = ("baseline", "sft", "ear")
METRICS = ("sub", "obj", "mean")
Results = dict[str, dict[str, Run]]  # by backbone, then by stage


def finished_runs(settings: Settings, data: Data) -> Results:
    """Every backbone's finished stages for this seed and variant, on this very data."""
    results: Results = {}
    for folder in sorted((settings.folder / "runs").glob("*/")):
        own = settings.model_copy(update={"backbone": folder.name})
        runs = {name: Run(run_folder(own, name)) for name in STAGES}
        runs = {
            name: run for name, run in runs.items() if run.finished and run.record["inputs"]["data"] == data.fingerprint
        }
        if "ear" in runs and ("sft" not in runs or runs["ear"].record["inputs"]["sft"] != runs["sft"].key):
            del runs["ear"]  # it continued an SFT run that has been replaced
        if runs:
            results[folder.name] = runs
    if not results:
        raise InputError(
            f"{settings.folder} has no finished run for this data and seed. Run notebooks 02 and 03 first."
        )
    return results


def table2(results: Results, test: Sequence[Example]) -> pd.DataFrame:
    """The interval is that of `mean`."""
    rows = []
    for backbone, runs in results.items():
        for stage, run in runs.items():
            scores = measure(test, run.predictions())
            values = {name: scores[name].value if name in scores else None for name in METRICS}
            interval = {name: getattr(scores["mean"], name) for name in ("ci_low", "ci_high", "n")}
            rows.append({"backbone": backbone, "stage": stage} | values | interval)
    return pd.DataFrame(rows)


def details(results: Results, test: Sequence[Example]) -> pd.DataFrame:
    """Every metric with its interval, and each stage's paired gain over the one before."""
    variants: dict[str, dict[str, Estimate]] = {}
    for backbone, runs in results.items():
        predictions = {stage: run.predictions() for stage, run in runs.items()}
        scores = {stage: measure(test, answers) for stage, answers in predictions.items()}
        for earlier, later in pairwise(predictions):
            scores[f"{later}_minus_{earlier}"] = difference(test, predictions[later], predictions[earlier])
        variants |= {_variant(name, backbone, results): score for name, score in scores.items()}
    return _long_form(variants)


def controls(results: Results, test: Sequence[Example]) -> pd.DataFrame:
    """`image_blind` is the better of the EAR model on shuffled images and the median box for each relation."""
    variants = {}
    for backbone, runs in results.items():
        if "ear" in runs:
            scores = {name: measure(test, runs["ear"].predictions(name)) for name in ("shuffled_images", "median_box")}
            scores["image_blind"] = max(scores.values(), key=lambda score: score["mean"].value)
            for name, score in scores.items():
                variants[_variant(name, backbone, results)] = {k: v for k, v in score.items() if k in METRICS}
    return _long_form(variants)


def reported(results: Results) -> pd.DataFrame:
    """The paper's own figures for those of the backbones that it covers."""
    table = pd.read_csv(Path(__file__).with_name("reported.csv"), comment="#")
    models = {run.record["settings"]["reported_as"] for runs in results.values() for run in runs.values()}
    return table[table["model"].isin(models)].rename(columns={name: f"reported_{name}" for name in METRICS})


def provenance(settings: Settings, models: Sequence[str]) -> str:
    """Names what a table or figure was measured on, so that nobody takes it for the paper's."""
    data = Path(settings.data).name if settings.data else "generated scenes"
    variant = f", variant {settings.variant}" if settings.variant else ""
    return f"Profile {settings.profile}, model {', '.join(models)}, data {data}, seed {settings.seed}{variant}"


def write_table(table: pd.DataFrame, folder: Path, name: str, caption: str) -> str:
    """Write NAME.csv, NAME.md and NAME.tex, and return the table as plain text."""
    write_text(folder / f"{name}.csv", table.map(_cell_text).to_csv(index=False, float_format="%.2f"))
    markdown = table.map(_markdown_text).to_markdown(index=False, floatfmt=".1f")
    write_text(folder / f"{name}.md", f"{_markdown_text(caption)}\n\n{markdown}\n")
    styled = table.style.hide().format(precision=1, escape="latex", na_rep="--").format_index(escape="latex", axis=1)
    escaped = pd.DataFrame([[caption]]).style.format(escape="latex").hide().hide(axis=1).to_string().strip()
    write_text(folder / f"{name}.tex", styled.to_latex(caption=escaped, hrules=True))
    return f"{caption}\n\n{table.to_markdown(index=False, floatfmt='.1f')}\n"


def write_tables(settings: Settings, results: Results, test: Sequence[Example]) -> dict[str, str]:
    origin, paper = provenance(settings, list(results)), reported(results)
    tables = {
        "table2": (table2(results, test), f"Table 2: Acc@0.5 in percent, with the 95% interval of the mean. {origin}."),
        "details": (details(results, test), f"All metrics and paired gains, in percent. {origin}."),
        "controls": (controls(results, test), f"Image-blind controls, in percent. {origin}."),
    }
    if len(paper):
        tables["reported"] = paper, "Reported by the EAR paper on ME-RSRG; not measured here."
    return {
        name: write_table(table, settings.folder / "tables", name, caption) for name, (table, caption) in tables.items()
    }


def _variant(name: str, backbone: str, results: Results) -> str:
    return name if len(results) == 1 else f"{name}/{backbone}"


def _long_form(variants: dict[str, dict[str, Estimate]]) -> pd.DataFrame:
    rows = [
        {"variant": variant, "task": "multi_entity", "metric": metric} | asdict(estimate)
        for variant, scores in variants.items()
        for metric, estimate in scores.items()
    ]
    return pd.DataFrame(rows, columns=["variant", "task", "metric", "value", "ci_low", "ci_high", "n"])


def _cell_text(value: Any) -> Any:
    """Keep a spreadsheet from reading a name as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@")) else value


def _markdown_text(value: Any) -> Any:
    return re.sub(r"([\\`*|<>\[\]$]|\b_|_\b)", r"\\\1", value) if isinstance(value, str) else value
