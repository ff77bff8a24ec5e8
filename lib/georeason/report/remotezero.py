"""RemoteZero's tables and figure: accuracy by round, paired differences, and the verifier's drift."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from georeason.data.examples import Example
from georeason.files import read_json
from georeason.metrics import Estimate, difference, grounding_tally, measure
from georeason.pipeline.runs import Run, run_folder
from georeason.report.figures import panel_grid
from georeason.report.results import alike
from georeason.settings import Settings
from georeason.table_files import long_form, write_table

TASK = "grounding"
# What an ablation may change, and what follows from that.
ABLATED = ("zero_evolve", "zero_growing", "zero_labels", "zero_padding", "zero_penalty", "zero_rounds", "previous")


def round_names(runs: Sequence[Run]) -> list[str]:
    return ["start", *(f"round{number}" for number in range(1, len(runs)))]


def by_round(runs: Sequence[Run], test: Sequence[Example]) -> pd.DataFrame:
    scores = (measure(test, run.predictions(), grounding_tally) for run in runs)
    return _long_form(dict(zip(round_names(runs), scores, strict=True)))


def gains(settings: Settings, runs: Sequence[Run], test: Sequence[Example]) -> pd.DataFrame:
    """The last round against the start; and an ablation's against the standard run's, if that has finished."""
    last = round_names(runs)[-1]
    others = {"start": runs[0]}
    standard = Run(run_folder(settings.model_copy(update={"ablation": ""}), last))
    if settings.ablation and standard.finished and alike(standard, runs[-1], *ABLATED):
        others["standard"] = standard
    ours = runs[-1].predictions()
    return _long_form(
        {
            f"{last}_minus_{name}": difference(test, ours, run.predictions(), grounding_tally)
            for name, run in others.items()
        }
    )


def drift(runs: Sequence[Run]) -> pd.DataFrame:
    """Each round's verifier on the same random crops, in percent. It needs no labels."""
    files = {name: run.folder / "drift.json" for name, run in zip(round_names(runs), runs, strict=True)}
    probes = {name: read_json(file) for name, file in files.items() if file.exists()}
    rows = []
    for name, probe in probes.items():
        confidences = np.array(probe["confidences"])
        values = {
            "confidence_on_random_crops": confidences.mean(),
            "change_from_round1": np.abs(confidences - probes["round1"]["confidences"]).mean(),
            "verdict_mass": probe["verdict_mass"],
        }
        rows += [{"variant": name, "metric": k, "value": 100 * v, "n": len(confidences)} for k, v in values.items()]
    return long_form(rows, TASK)


def write_round_tables(settings: Settings, runs: Sequence[Run], test: Sequence[Example], origin: str) -> dict[str, str]:
    tables = {
        "remotezero": (by_round(runs, test), "RemoteZero by round, in percent, with 95% intervals"),
        "remotezero_gains": (gains(settings, runs, test), "Paired differences, in points"),
        "remotezero_drift": (drift(runs), "Each round's verifier on the same random crops, in percent"),
    }
    folder = settings.folder / "tables"
    return {name: write_table(table, folder, name, f"{title}. {origin}.") for name, (table, title) in tables.items()}


def draw_rounds(runs: Sequence[Run], test: Sequence[Example], title: str) -> Figure:
    table = pd.concat([by_round(runs, test), drift(runs)])
    names = ["acc@0.5", "giou", "confidence_on_random_crops"]
    figure, panels = panel_grid(len(names) + 1, title, height=2.8)
    for axes, name in zip(panels, names, strict=False):
        rows = table[table["metric"] == name]
        numbers = [round_names(runs).index(variant) for variant in rows["variant"]]
        axes.plot(numbers, rows["value"], marker="o")
        axes.fill_between(numbers, rows["ci_low"], rows["ci_high"], alpha=0.2)
        axes.set(title=name, xlabel="round", ylim=(0, 100), xticks=range(len(runs)))
    rewards = pd.Series([entry["reward"] for run in runs[1:] for entry in run.log if "reward" in entry])
    panels[-1].plot(rewards.rolling(max(1, len(rewards) // 30), center=True).mean())
    panels[-1].set(title="reward", xlabel="step")
    return figure


def _long_form(scores: dict[str, dict[str, Estimate]]) -> pd.DataFrame:
    rows = ({"variant": name, "metric": k} | asdict(v) for name, own in scores.items() for k, v in own.items())
    return long_form(rows, TASK)
