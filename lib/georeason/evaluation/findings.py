"""Whether each method helped, read from the paired differences in a profile's tables."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from georeason.evaluation.layout import COMPARED, LONG_FORM, main_metric, run_names
from georeason.evaluation.names import MINUS, label, main_label

# The tables that answer for a method: its name, and what the differences that count are taken against.
METHODS = {
    "details": ("EAR", ""),
    "remotezero_gains": ("RemoteZero", ""),
    "alignment": ("GeoSolver's training", ""),
    "search_gains": ("GeoSolver's search", "greedy"),
}


class Finding(NamedTuple):
    subject: str  # what is set against what
    metric: str
    value: float
    ci_low: float
    ci_high: float

    @property
    def verdict(self) -> str:
        return "Helped" if self.ci_low > 0 else "Hurt" if self.ci_high < 0 else "No clear effect"


def findings(name: str, table: pd.DataFrame) -> tuple[str, list[Finding]]:
    """A heading, and the differences in the main metric. Most tables have none."""
    if len(table) and {"run", *COMPARED} <= set(table):
        differing = ", ".join(name for name in run_names(table) if name != "run")
        return f"Sweep of {differing or 'a setting that changes nothing here'}", list(_between_runs(table))
    if name not in METHODS or not set(LONG_FORM) <= set(table):
        return "", []
    heading, against = METHODS[name]
    return heading, list(_between_variants(table[table["variant"].str.contains(MINUS + against)]))


def _between_variants(paired: pd.DataFrame) -> Iterator[Finding]:
    for variant, rows in paired.dropna(subset="ci_low").groupby("variant", sort=False):
        name, _, model = str(variant).partition("/")
        rows = rows[rows["task"] == "all"] if "all" in set(rows["task"]) else rows
        row = rows[rows["metric"] == main_metric(rows["metric"])].iloc[0]
        metric = main_label(row["metric"], row["task"])
        yield Finding(f"{model}: {label(name)}" if model else label(name), metric, *row[["value", "ci_low", "ci_high"]])


def _between_runs(table: pd.DataFrame) -> Iterator[Finding]:
    names, main = run_names(table), main_metric(table["metric"])
    first, *others = (row for _, row in table[table["metric"] == main].iterrows())
    for row in (row for row in others if pd.notna(row["difference"])):
        ours, theirs = (", ".join(filter(None, names.loc[each["run"]])) for each in (row, first))
        yield Finding(
            f"{ours} vs {theirs}", main_label(main), *row[["difference", "difference_low", "difference_high"]]
        )
