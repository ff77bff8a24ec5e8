"""The boxes that a trace claims, and the true box that each should have been."""

import math
import random
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from georeason.data.answers import find_written_boxes
from georeason.data.boxes import Box, around, centre, iou, remap
from georeason.data.images import image_size
from georeason.engine import Branch
from georeason.engine.policy import Policy
from georeason.geosolver.solver import Solver
from georeason.geosolver.tasks.problems import Problem
from georeason.geosolver.tasks.traces import true_trace

SPREADS = (0.08, 0.2, 0.35)  # of a moved box's centre and sides, in sides of the box


class Claim(NamedTuple):
    box: Box  # in pixels
    words: str  # the step that first writes it, which may say what it holds
    step: int


def steps_of(policy: Policy, trace: Branch) -> list[str]:
    """A policy that does not reason in steps takes one."""
    tokens = trace.tokens
    ends = policy.step_ends(tokens) if isinstance(policy, Solver) else [len(tokens) - 1]
    return [policy.backbone.decode(tokens[start + 1 : end + 1]) for start, end in pairwise([-1, *ends])]


def claims_of(policy: Policy, trace: Branch) -> list[Claim]:
    """In the order written. An answer that repeats a box of the reasoning claims nothing new."""
    view, found = trace.leaf.tree.view, dict[Box, Claim]()
    frame, canvas = policy.backbone.frame.bounds(view.resized), policy.backbone.canvas(view.size)
    for step, words in enumerate(steps_of(policy, trace)):
        for box in find_written_boxes(words):
            found.setdefault(box, Claim(remap(box, frame, canvas), words, step))
    return list(found.values())


def nearest_truth(problem: Problem, claim: Claim, classes: Sequence[str]) -> Box | None:
    """Of the objects that the claim may stand for, the one that it overlaps most.

    With labels, those are the objects of the class that is asked about, or else of those that its step or its query
    names. Without, they are the boxes of the true trace.
    """
    in_step, in_query = ([name for name in classes if name in text] for text in (claim.words, problem.query))
    named = [problem.category] if problem.category else in_step or in_query
    if problem.labels:
        boxes = [label.box for label in problem.labels if label.category in named or not named]
    else:
        boxes = find_written_boxes(true_trace(problem, image_size(problem.image)))
        boxes += (entity["box"] for entity in problem.entities)
    return max((box for box in boxes if iou(box, claim.box)), key=lambda box: iou(box, claim.box), default=None)


def moved(claim: Claim, rng: random.Random) -> Claim:
    """Shifted and stretched at random, by a little or by much."""
    (x, y), spread = centre(claim.box), rng.choice(SPREADS)
    width, height = claim.box[2] - claim.box[0], claim.box[3] - claim.box[1]
    dx, dy, wider, taller = (rng.gauss(0, spread) for _ in range(4))
    box = around(x + dx * width, y + dy * height, width * math.exp(wider), height * math.exp(taller))
    return claim._replace(box=box)
