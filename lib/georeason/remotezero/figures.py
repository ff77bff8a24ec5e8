"""What RemoteZero's verifier sees and says, and the curves of its rounds."""

from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.figure import Figure

from georeason.data.boxes import Box
from georeason.data.examples import Example
from georeason.data.images import open_image
from georeason.evaluation.figures import panel_grid, printable, running_mean
from georeason.remotezero.reward import CropReward, crop
from georeason.remotezero.rounds import round_names
from georeason.remotezero.tables import by_round, drift
from georeason.rewards.crop import window
from georeason.runs.folders import Run


def draw_crops(reward: CropReward, example: Example, boxes: Mapping[str, Box]) -> Figure:
    """The crop of each named box, with its verdict, its penalty and its reward."""
    image, count = open_image(example.image), len(boxes)
    judged = reward.parts(list(boxes.values()), [example.image] * count, [example.query] * count)
    figure, panels = panel_grid(count, f"Crops, judged for: {printable(example.query)}", height=3.4)
    for axes, (name, box), parts in zip(panels, boxes.items(), judged, strict=True):
        if part := window(box, image.size, reward.padding):
            axes.imshow(crop(image, part))
        fit = "" if parts.fit is None else f", fit {parts.fit:.2f}"
        verdict = f"confidence {parts.confidence:.2f}{fit}\npenalty {parts.penalty:.2f}, reward {parts.total:.2f}"
        axes.set(title=name, xlabel=verdict, xticks=[], yticks=[])
    return figure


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
    log = pd.DataFrame([entry for run in runs[1:] for entry in run.log])
    logged = "reward" if "reward" in log else "loss"  # a round of imitation is SFT
    panels[-1].plot(running_mean(log[logged].dropna().reset_index(drop=True), 30))
    panels[-1].set(title=logged, xlabel="step")
    return figure
