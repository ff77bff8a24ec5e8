"""Boxes on images, training curves, compared runs and a drawn token tree; and a figure as files for a paper."""

import inspect
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from georeason.data.answers import COLOURS
from georeason.data.boxes import Box
from georeason.data.examples import Example, Prediction
from georeason.data.images import open_image
from georeason.engine import Branch, Node
from georeason.engine.policy import Policy
from georeason.evaluation.layout import main_metric, run_names
from georeason.evaluation.names import label, main_label
from georeason.support.files import replacing

COLUMNS = 4
REWARD_CURVES = ("reward", "rewards/format", "rewards/entity", "rewards/relation")
GRPO_CURVES = (*REWARD_CURVES, "entities_per_answer", "equal_groups", "entropy", "eval_mean")


def titled_figure(title: str, height: float, width: float = 12.8) -> Figure:
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(title.strip(), fontsize=10, parse_math=False, wrap=True)
    return figure


def panel_grid(panels: int, title: str, height: float) -> tuple[Figure, list[Axes]]:
    columns = min(COLUMNS, panels)
    rows = -(-panels // columns)
    figure = titled_figure(title, height * rows + 0.5, 3.2 * max(columns, 3))
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(panels)]


def write_figure(figure: Figure, folder: Path, name: str, origin: str) -> str:
    """Write NAME.png and NAME.pdf without the title. That goes into their metadata, as the caption that is returned."""
    for axes in (axes for axes in figure.axes if not axes.images):  # a picture's title is a user's query
        legend = axes.get_legend()
        for text in (axes.title, axes.xaxis.label, axes.yaxis.label, *(legend.get_texts() if legend else ())):
            text.set_text(label(text.get_text()) if text.get_parse_math() else text.get_text())
    lines = [*figure.get_suptitle().splitlines(), origin]
    caption = " ".join(line if line.endswith((".", "?")) else f"{line}." for line in lines if line)
    titles = [text for text in figure.texts if text.get_text() == figure.get_suptitle()]
    layout = figure.get_layout_engine()
    for title in titles:
        title.set(visible=False, in_layout=False)
    with replacing(folder / f"{name}.png") as scratch:
        figure.savefig(scratch, dpi=110, metadata={"Description": caption})
    figure.set_layout_engine("none")  # it is laid out now
    with replacing(folder / f"{name}.pdf") as scratch, rc_context({"pdf.fonttype": 42}):  # publishers refuse Type 3
        figure.savefig(scratch, dpi=150, metadata={"Subject": caption, "CreationDate": None})
    figure.set_layout_engine(layout)
    for title in titles:
        title.set(visible=True, in_layout=True)
    return caption


def show_image(axes: Axes, image: Path) -> None:
    axes.imshow(open_image(image))
    axes.set(autoscale_on=False, xticks=[], yticks=[], frame_on=False)


def outline(axes: Axes, box: Box, colour: Any, dashed: bool = False) -> None:
    x1, y1, x2, y2 = box
    edge = Rectangle((x1 - 0.5, y1 - 0.5), x2 - x1, y2 - y1, fill=False)  # imshow puts a pixel's middle at its index
    edge.set(edgecolor=colour, linestyle="--" if dashed else "-", linewidth=1.2 if dashed else 2)
    axes.add_patch(edge)


def running_mean(values: pd.Series, windows: int = 15) -> pd.Series:
    return values.rolling(max(1, len(values) // windows), center=True).mean()


def spread(examples: Sequence[Example], count: int = 8) -> list[Example]:
    """Examples at even steps through the list, so that none is picked for how it turned out."""
    return list(examples[:: max(1, len(examples) // count)][:count])


def draw_boxes(
    examples: Sequence[Example],
    predictions: Sequence[Prediction] = (),
    title: str = "",
    captions: Mapping[str, str] | None = None,
) -> Figure:
    """True boxes are dashed, and predicted ones solid. `captions` go below the pictures, by id."""
    predicted = {prediction.id: prediction.entities for prediction in predictions}
    key = "Subject in pink, objects in green" + ("; truth dashed, prediction solid" if predictions else "")
    figure, panels = panel_grid(len(examples), f"{title}\n{key}", height=4.7 if captions else 3.5)
    for axes, example in zip(panels, examples, strict=True):
        show_image(axes, example.image)
        query = "(No target) " * example.has_no_target + example.query
        axes.set_title(textwrap.fill(query, 42, max_lines=3), fontsize=9, parse_math=False)
        if captions:
            axes.set_xlabel(textwrap.fill(captions[example.id], 48, max_lines=6), fontsize=8, parse_math=False)
        for entities, dashed in ((example.entities, bool(predictions)), (predicted.get(example.id, []), False)):
            for entity in entities:
                outline(axes, entity["box"], COLOURS[entity["role"]], dashed)
    return figure


def printable(text: str) -> str:
    return "".join(c if c.isascii() and c.isprintable() else "?" for c in text)


def draw_curves(log: Sequence[dict[str, float]], names: Sequence[str] = GRPO_CURVES, title: str = "") -> Figure:
    """Each logged value by step, with its running mean; validation scores as points."""
    table = pd.DataFrame(log)
    names = [name for name in names if name in table]
    figure, panels = panel_grid(len(names), title, height=2.4)
    for axes, name in zip(panels, names, strict=True):
        values = table.set_index("step")[name].dropna()
        if name.startswith("eval_"):
            sns.lineplot(values, marker="o", color="C1", ax=axes)
        else:
            sns.lineplot(values, alpha=0.25, color="C0", ax=axes)
            sns.lineplot(running_mean(values), color="C0", ax=axes)
        axes.set(title=label(name), xlabel="Step", ylabel="")
    return figure


def draw_comparison(table: pd.DataFrame, title: str = "") -> Figure:
    """Each run's main metric, and its paired difference from the first run, with 95% intervals."""
    names, main = run_names(table), main_metric(table["metric"])
    rows = table[table["metric"] == main]
    figure = titled_figure(title, 0.35 * len(rows) + 1.3, width=7.5)
    scores, gains = figure.subplots(1, 2, sharey=True)
    panels = {scores: ("value", "ci_low", "ci_high"), gains: ("difference", "difference_low", "difference_high")}
    for axes, (value, low, high) in panels.items():
        axes.hlines(range(len(rows)), rows[low], rows[high])
        axes.plot(rows[value], range(len(rows)), "o")
        axes.grid(axis="x", alpha=0.3)
    gains.axvline(0, color="grey", linewidth=1)
    gains.set_xlabel("Difference from the first, in points")
    scores.set(xlabel=f"{main_label(main)}, in percent", ylim=(len(rows) - 0.5, -0.5))
    ticks = [", ".join(filter(None, row)) for row in names.to_numpy()]
    scores.set_yticks(range(len(rows)), [textwrap.fill(tick, 40, max_lines=2) for tick in ticks], parse_math=False)
    if list(names) != ["run"]:
        scores.set_title(textwrap.fill(", ".join(names), 60), loc="left", fontsize=10, parse_math=False)
    return figure


def draw_tree(policy: Policy, group: Sequence[Branch], notes: Sequence[str], title: str = "") -> Figure:
    """One row for each sample. Tokens that an earlier row holds already are grey: they are computed once."""
    figure = titled_figure(f"{title}\nGrey text is shared with a row above, and computed once", 0.3 * len(group) + 0.7)
    axes, seen = figure.add_subplot(), set[Node]()
    axes.set(ylim=(len(group), -1))
    axes.set_axis_off()
    rows = sorted(zip(group, notes, strict=True), key=lambda row: row[0].tokens)
    for row, (branch, note) in enumerate(rows):
        shared = policy.backbone.decode(branch.tokens[: sum(node in seen for node in branch.nodes)])
        text = policy.backbone.decode(branch.tokens)
        seen.update(branch.nodes)
        for part, colour in ((" " * len(shared) + text[len(shared) :], "black"), (shared, "#aaaaaa")):
            axes.text(0.06, row, printable(part[:165]), color=colour, family="monospace", fontsize=8, parse_math=False)
        axes.text(0, row, note, color="C0", fontsize=9, parse_math=False)
    return figure


def source_of(*functions: Any) -> Any:
    """The library's own code, for a notebook to show."""
    from IPython.display import Code

    return Code("\n\n".join(map(inspect.getsource, functions)), language="python")
