"""What people read in place of the names in CSV files and logs. names.csv has them; any other name is tidied."""

import csv
import re
from functools import cache
from pathlib import Path

MINUS = "_minus_"  # in the name of a paired difference


def label(name: str) -> str:
    """Text that does not look like one of our names is a user's, and stays as it is."""
    if name in _known():
        return _known()[name]["label"]
    if MINUS in name:
        return " vs ".join(map(label, name.split(MINUS)))
    if found := re.fullmatch(r"(\w+)@(\d+)", name):
        return f"{label(found[1])}, N = {found[2]}"
    if found := re.fullmatch(r"([a-z]+)=(.+)", name):
        return f"{label(found[1])}: {found[2].replace('_', ' ')}"
    if name.startswith("rewards/"):
        return f"{label(name.removeprefix('rewards/'))} reward"
    if re.fullmatch(r"[a-z][a-z0-9_ ]*", name):
        name = re.sub(
            r"^eval_", "validation_", re.sub(r"^best_of_", "best-of-", re.sub(r"^round(?=\d)", "round ", name))
        )
        return name.replace("_", " ").capitalize()
    return name


def main_label(metric: str, task: str = "") -> str:
    """For a metric that stands alone, with no heading to say what it is the mean of."""
    if "all" in (metric, task):
        return "Mean over tasks"
    return "Mean Acc@0.5" if metric == "mean" and task in ("", "multi_entity") else label(metric)


def direction(metric: str) -> int:
    """1 if more is better, -1 if less is, and 0 for a cost, a count or a metric that is not known."""
    return {"high": 1, "low": -1}.get(_known().get(metric.partition("=")[0], {}).get("best", ""), 0)


def terms_in(text: str) -> dict[str, str]:
    """The meaning of each label that the text has."""
    explained = (row for row in _known().values() if row["meaning"])
    return {row["label"]: row["meaning"] for row in explained if re.search(rf"\b{re.escape(row['label'])}(?!\w)", text)}


@cache
def _known() -> dict[str, dict[str, str]]:
    lines = Path(__file__).with_suffix(".csv").read_text("utf-8").splitlines()
    return {row["name"]: row for row in csv.DictReader(line for line in lines if not line.startswith("#"))}
