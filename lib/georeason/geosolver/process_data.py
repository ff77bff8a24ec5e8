"""GeoPRM's training data: traces in which every token is right until a first wrong one."""

import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from statistics import fmean, pstdev
from typing import NamedTuple

from georeason.data.boxes import iou
from georeason.engine import Branch, Node, Sampling
from georeason.geosolver.look.claims import claims_of, nearest_truth
from georeason.geosolver.solver import Solver, outcomes
from georeason.geosolver.tasks.injection import KINDS, corrupt
from georeason.geosolver.tasks.outcomes import is_correct
from georeason.geosolver.tasks.problems import Problem
from georeason.geosolver.tasks.traces import true_trace
from georeason.geosolver.tree_grpo import EntropyTree, leaf_rewards
from georeason.rewards.process import box_confidence

CLEAN, ROLLOUT = "clean", "rollout"
# Omissions are the hardest to see. A reward model that misses them makes a search prefer short traces.
TRAINING_MIX = (*KINDS, "omission", "omission", "attribute")


class Sample(NamedTuple):
    tokens: list[int]
    error: int  # the index of the first wrong token; the length if there is none
    kind: str


def monte_carlo_labels(paths: Sequence[Branch], correct: Sequence[bool]) -> list[Sample]:
    """A token is right while some continuation from it ends correct. Equal paths are one sample."""
    under = leaf_rewards(paths, correct)
    distinct = {path.leaf: path for path in paths}.values()
    return [Sample(path.tokens, sum(any(under[node]) for node in path.nodes), ROLLOUT) for path in distinct]


def soft_values(
    solver: Solver, problem: Problem, traces: Sequence[Branch], classes: Sequence[str]
) -> list[list[float]]:
    """A value from 0 to 1 for each step of one problem's traces.

    It is the mean outcome of the traces that share the step, so the last step's is the outcome, omissions and all.
    An earlier step with a box has a surer label: how well that box fits its object.
    """
    under, found = leaf_rewards(traces, outcomes(solver, [problem] * len(traces), traces)), []
    for trace in traces:
        nodes, fits = trace.nodes, defaultdict[int, list[float]](list)
        values = [fmean(under[nodes[end]]) for end in solver.step_ends(trace.tokens)]
        for claim in claims_of(solver, trace):
            truth = nearest_truth(problem, claim, classes)
            fits[claim.step].append(box_confidence(iou(claim.box, truth)) if truth else 0.0)
        found.append([min(fits[step], default=value) for step, value in enumerate(values[:-1])] + values[-1:])
    return found


def from_trees(
    solver: Solver, problems: Sequence[Problem], tree: EntropyTree, temperature: float, min_std: float
) -> list[list[Sample]]:
    """Each problem's samples. One whose outcomes hardly differ gives none."""
    seeds, found = [("process", problem.id) for problem in problems], []
    trees = tree(solver.backbone, solver.ask_apart(problems), Sampling(solver.max_new_tokens, temperature), seeds)
    for problem, paths in zip(problems, trees, strict=True):
        values = outcomes(solver, [problem] * len(paths), paths)
        correct = [is_correct(problem.task, value) for value in values]
        found.append(monte_carlo_labels(paths, correct) if pstdev(values) >= min_std else [])
    return found


def injected(
    solver: Solver,
    problem: Problem,
    start: Node,
    classes: Sequence[str],
    count: int,
    kinds: Sequence[str] = TRAINING_MIX,
) -> list[Sample]:
    """The true trace, then up to `count` with one error each. The kinds of error take turns."""
    rng, view = random.Random(problem.id), start.tree.view
    clean = solver.trace_tokens(true_trace(problem, view.size), view)
    if len(clean) > solver.max_new_tokens:  # the policy could not have written it
        return []
    samples = [Sample(clean, len(clean), CLEAN)]
    for kind in (kind for _ in range(count) for kind in rng.sample(kinds, len(kinds))):
        if len(samples) <= count and (trace := corrupt(problem, view.size, kind, classes, rng)):
            tokens = solver.trace_tokens(trace, view)
            if all(tokens != sample.tokens for sample in samples):  # a coarse frame can round an error away
                same = takewhile(lambda pair: pair[0] == pair[1], zip(tokens, clean, strict=False))
                samples.append(Sample(tokens, sum(1 for _ in same), kind))
    return samples if len(samples) > 1 else []
