"""GeoSolver's pictures: problems, a rollout tree, a trace coloured by confidence, calibration, and search curves."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import pandas as pd
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure

from georeason.data.answers import Entity, find_written_boxes
from georeason.data.boxes import Box
from georeason.data.images import open_image
from georeason.engine import Branch, Node, Tree
from georeason.evaluation.figures import draw_boxes, outline, panel_grid, printable, show_image, titled_figure
from georeason.geosolver.look.crops import CONTEXT, crop
from georeason.geosolver.report.geoprm import calibration, read_verdicts
from georeason.geosolver.solver import Solver
from georeason.geosolver.tasks.problems import Problem
from georeason.geosolver.tree_grpo import leaf_rewards, tree_advantages
from georeason.rewards.process import box_confidence
from georeason.runs.folders import Run
from georeason.train.method import Advantages

SHADES = colormaps["RdYlGn"]


def draw_problems(problems: Sequence[Problem], title: str) -> Figure:
    """The first problem of each task, with its evidence."""
    firsts, shown = {problem.task: problem for problem in reversed(problems)}, []
    for problem in reversed(firsts.values()):
        evidence = [Entity(role="object", box=label.box) for label in problem.evidence]
        shown.append(problem.model_copy(update={"entities": [*evidence, *problem.entities]}))
    captions = {p.id: printable(f"{p.task}: {p.truths[0].text}".strip(": ")) for p in shown}
    return draw_boxes(shown, title=title, captions=captions)


def draw_values(leaves: Mapping[str, float], advantages: Advantages = tree_advantages) -> Figure:
    """A tree small enough to check by hand. Each key is a path's words, and its value is that leaf's reward."""
    root, words = Tree([], None).root, sorted({word for path in leaves for word in path.split()})  # type: ignore[arg-type]
    paths: list[Any] = [root.extend(map(words.index, path.split())) for path in leaves]
    under, rewards = leaf_rewards(paths, list(leaves.values())), torch.tensor(list(leaves.values()))
    rows = leaf_rewards(paths, range(len(paths)))  # a node stands level with the middle of its leaves
    places = {root: (0, (len(paths) - 1) / 2)}
    figure = Figure(figsize=(10, 0.65 * len(paths) + 0.8), layout="constrained")
    axes = figure.add_subplot(title="V is the mean reward of the leaves under a token, and A its advantage")
    label = partial(axes.text, ha="center", va="center", parse_math=False)
    label(*places[root], f"question\nV = {rewards.mean():.2f}", bbox={"facecolor": "white"})
    for path, values in zip(paths, advantages(paths, rewards), strict=True):
        steps = zip(path.nodes, path.tokens, values.expand(len(path.nodes)), strict=True)
        for depth, (node, token, advantage) in enumerate(steps, 1):
            if node not in places:
                places[node], value = (depth, fmean(rows[node])), fmean(under[node])
                axes.plot(*zip(places[node.parent], places[node], strict=True), color="grey")
                text = f"{words[token]}\nV = {value:.2f}, A = {advantage:+.2f}"
                label(*places[node], text, bbox={"facecolor": SHADES(0.2 + 0.6 * value)})
    axes.set(ylim=(len(paths) - 0.4, -0.6), xmargin=0.15)
    axes.set_axis_off()
    return figure


def draw_rollout_tree(paths: Sequence[Branch], rewards: Sequence[float], title: str) -> Figure:
    """Each token is drawn once, coloured by its value: the mean reward of the leaves under it."""
    under = leaf_rewards(paths, rewards)
    rows = sorted({path.leaf: path for path in paths}.values(), key=lambda path: path.tokens)
    figure = titled_figure(title, 0.2 * len(rows) + 1.6)
    axes, heights = figure.add_subplot(), dict[Node, int]()
    for row, path in enumerate(rows):
        for depth, node in enumerate(path.nodes):
            if node not in heights:
                heights[node], colour = row, SHADES(fmean(under[node]))
                before, width = heights.get(node.parent, 0), len(under[node]) ** 0.5 + 1
                axes.plot([depth, depth, depth + 1], [before, row, row], color=colour, linewidth=width)
        axes.text(len(path.nodes) + 0.3, row, f"{fmean(under[path.leaf]):.2f}", va="center", fontsize=8)
    axes.set(ylim=(len(rows), -1), yticks=[], facecolor="#dddddd")
    axes.set_xlabel("tokens. Red is a value of 0 and green of 1; a thicker line has more leaves")
    return figure


def draw_traces(
    solver: Solver, problem: Problem, traces: Sequence[Branch], confidences: Sequence[Sequence[float]], title: str
) -> Figure:
    """Each trace beside its image. A step and its boxes have the colour of the reward model's confidence."""
    figure = titled_figure(f"{title}\n{printable(problem.query)}", 3.2 * len(traces) + 0.6)
    panels = figure.subplots(len(traces), 2, squeeze=False, width_ratios=(1, 3))
    for (picture, text), trace, steps in zip(panels, traces, confidences, strict=True):
        show_image(picture, problem.image)
        ends = solver.step_ends(trace.tokens)
        for row, (start, end, value) in enumerate(zip([-1, *ends], ends, steps, strict=False)):
            step = solver.backbone.decode(trace.tokens[start + 1 : end + 1]).strip()
            line = textwrap.fill(f"{value:.2f}  {printable(step)}", 120, max_lines=2)
            style = {"facecolor": SHADES(value), "alpha": 0.6, "linewidth": 0}
            text.text(0, row, line, family="monospace", fontsize=9, bbox=style, va="center", parse_math=False)
            for box in find_written_boxes(solver.to_pixels(step.partition("</think>")[0], trace.leaf.tree.view)):
                outline(picture, box, SHADES(value))
        text.set_ylim(max(8, len(steps)), -1)
        text.set_axis_off()
    return figure


def draw_calibration(runs: Mapping[str, Run], test: Sequence[Problem], title: str) -> Figure:
    figure, (curve, counts) = panel_grid(2, title, height=3.2)
    curve.plot([0, 1], [0, 1], color="grey", linestyle=":")
    for name, run in runs.items():
        table = calibration(read_verdicts(run, test))
        curve.plot(table["confidence"], table["right"], marker="o", label=name)
        counts.plot(table["confidence"], table["steps"], marker="o")
    curve.set(xlabel="confidence in a step", ylabel="share that are right")
    counts.set(xlabel="confidence in a step", ylabel="steps")
    curve.legend(fontsize=8)
    return figure


def draw_search(by_budget: pd.DataFrame, title: str) -> Figure:
    """From the table of that name: the mean over tasks, against the budget and against all tokens."""
    table = by_budget.pivot_table("value", ["task", "variant"], "metric", sort=False).reset_index()
    table[["strategy", "budget"]] = table["variant"].str.split("@", expand=True)
    table = table.astype({"budget": int})
    views = [(task, cost) for task in table["task"].unique() for cost in ("budget", "tokens")]
    figure, panels = panel_grid(len(views), title, height=3.2)
    for axes, (task, cost) in zip(panels, views, strict=True):
        for name, rows in table[table["task"] == task].groupby("strategy", sort=False):
            axes.plot(rows[cost], rows["mean"], marker="o", linestyle=":" if name == "pass_at_n" else "-", label=name)
            if name == "greedy":  # the level to beat; adaptive search starts from its point, and hides it
                axes.axhline(rows["mean"].item(), color=axes.lines[-1].get_color(), linewidth=1)
        axes.set(title=f"mean of {task} tasks", xlabel=cost if cost == "budget" else "tokens, verifier included")
        axes.set_xscale("log", base=2)
    panels[0].legend(fontsize=6, ncols=2)
    return figure


def draw_crops(problem: Problem, qualities: Mapping[Box, float], title: str, most: int = 8) -> Figure:
    """What the second look sees of some boxes, from the best to the worst."""
    image, ranked = open_image(problem.image), sorted(qualities, key=qualities.__getitem__, reverse=True)
    figure, edge = titled_figure(f"{title}\n{printable(problem.query)}", 2.4), 64 - 64 / CONTEXT
    panels = figure.subplots(1, most, squeeze=False)[0]
    for axes, box in zip(panels, ranked[:: max(1, math.ceil(len(ranked) / most))], strict=False):
        axes.imshow(crop(image, box, 128))
        outline(axes, (edge, edge, 128 - edge, 128 - edge), SHADES(box_confidence(qualities[box])))
        axes.set_title(f"{qualities[box]:.2f}", fontsize=9)
    for axes in panels:
        axes.set_axis_off()
    return figure
