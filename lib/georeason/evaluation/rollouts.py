"""A recorded group of an RL run, drawn on its image."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from georeason.data.examples import Example, Prediction, listed
from georeason.evaluation.figures import draw_boxes, printable
from georeason.runs.folders import Run
from georeason.support.batching import grouped
from georeason.support.errors import InputError
from georeason.train.rollouts import read_rollouts

START, END = 80, 130  # the characters that are shown of a long completion; its answer comes last


def draw_rollouts(
    run: Run | Path | str, examples: Sequence[Example] | Path | str, step: int | None = None, group: int | None = None
) -> Figure:
    """A panel for each distinct sample of one group, the most favoured first.

    It takes the recorded step nearest to `step`, or the last; and that step's `group`, or its most uneven one.
    """
    if not (rows := read_rollouts(run)):
        raise InputError(f"{Path(run)} has recorded no step yet. Let it train for longer.")
    nearest = rows[-1]["step"] if step is None else min((row["step"] for row in rows), key=lambda n: abs(n - step))
    groups = grouped((row for row in rows if row["step"] == nearest), lambda row: row["group"])
    if group is None:
        group = max(groups, key=lambda place: sum(abs(row["advantage"]) for row in groups[place]))
    if group not in groups:
        raise InputError(f"Step {nearest} of {Path(run)} has no group {group!r}. Choose from {list(groups)}.")
    name = groups[group][0]["id"]
    if not (example := next((example for example in listed(examples)[1] if example.id == name), None)):
        raise InputError(f"The examples have none with the id {name!r}. Give those that {Path(run)} was trained on.")
    ranked = sorted(groups[group], key=lambda row: -row["advantage"])
    panels, answers, captions = list[Example](), [], {}
    for same in grouped(ranked, lambda row: (row["completion"], _earned(row))).values():
        key, text = str(len(panels)), printable(" ".join(same[0]["completion"].split()))
        heading = _earned(same[0]) + f" ({len(same)} samples)" * (len(same) > 1)
        panels.append(example.model_copy(update={"id": key, "query": heading}))
        answers.append(Prediction(id=key, entities=same[0]["entities"]))
        captions[key] = text if len(text) <= START + END else f"{text[:START]} [...] {text[-END:]}"
    return draw_boxes(panels, answers, f"Step {nearest}, group {group}: {example.query}", captions)


def _earned(row: dict[str, Any]) -> str:
    rewards = ", ".join(f"{name} {value:.3g}" for name, value in row["rewards"].items() if value is not None)
    return f"Advantage {row['advantage']:+.2f}: {rewards or 'no reward'}"
