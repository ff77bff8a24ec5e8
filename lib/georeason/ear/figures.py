"""EAR's successes and failures, and the rewards of its ablations."""

from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.figure import Figure

from georeason.data.answers import reasoning_of
from georeason.data.examples import Example, Prediction
from georeason.ear.failures import outcomes
from georeason.evaluation.figures import COLUMNS, draw_boxes, panel_grid, printable, running_mean, spread
from georeason.evaluation.names import label


def draw_cases(examples: Sequence[Example], predictions: Sequence[Prediction], title: str = "") -> Figure:
    """A row of successes and a row of failures, each with the model's reasoning."""
    by_id, captions = {prediction.id: prediction for prediction in predictions}, {}
    rows: dict[bool, list[Example]] = {False: [], True: []}
    for example in (example for example in examples if example.entities):
        prediction = by_id[example.id]
        kinds = outcomes(example, prediction)
        faults = [f"{entity['role']}: {kind.replace('_', ' ')}" for entity, kind in kinds if kind != "hit"]
        thought = printable(reasoning_of(prediction.completion)[:400])
        captions[example.id] = f"{'FAILURE (' + ', '.join(faults) + ')' if faults else 'SUCCESS'}: {thought}"
        rows[bool(faults)].append(example)
    shown = [example for row in rows.values() for example in spread(row, COLUMNS)]
    return draw_boxes(shown, predictions, title, captions)


def draw_rewards(logs: Mapping[str, Sequence[dict[str, float]]], title: str = "") -> Figure:
    """Several GRPO runs on the same axes, as running means. Each run's rewards have its own weights."""
    names = ["reward", "rewards/format", "rewards/entity", "entities_per_answer"]
    figure, panels = panel_grid(len(names), title, height=2.8)
    for variant, log in logs.items():
        table = pd.DataFrame(log).set_index("step").reindex(columns=names).dropna(how="all")
        for axes, name in zip(panels, names, strict=True):
            axes.plot(running_mean(table[name]), label=label(variant))
            axes.set(title=label(name), xlabel="Step")
    panels[0].legend(fontsize=8)
    return figure
