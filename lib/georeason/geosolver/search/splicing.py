"""Adaptive search with a second look: sample while that finds better boxes, then splice the best steps together.

A weak policy seldom gets every object right in one trace, but a few traces have a good box for each between them.
"""

from collections import defaultdict
from dataclasses import replace
from statistics import fmean

from georeason.data.boxes import Box
from georeason.engine import Rollout
from georeason.geosolver.look.claims import claims_of, step_tokens
from georeason.geosolver.search.evidence import objects, real_objects
from georeason.geosolver.search.state import SearchState, Trace, with_cost_of

ROUND = 4  # traces
LISTING = ("detection", "counting")  # the tasks whose steps list the objects


def adaptive_look(state: SearchState, budget: int, least_gain: float = 0.25) -> list[list[Trace]]:
    """Each problem's best trace, which carries the whole search's cost. The first that it samples is the greedy one.

    A problem stops after a further round that adds less than `least_gain` to the summed quality of its objects.
    """
    found: list[list[Trace]] = [[] for _ in state.roots]
    totals = dict.fromkeys(range(len(found)), -float("inf"))  # of the problems that go on
    for first in range(0, budget, ROUND):
        numbers = range(first, min(first + ROUND, budget))
        state.grow_into(found, [(row, state.roots[row], number or None) for row in totals for number in numbers])
        now = {row: sum(real_objects(state.boxes[row], objects(state.boxes[row])).values()) for row in totals}
        totals = {row: total for row, total in now.items() if total - totals[row] >= least_gain}
    stems = {row: _spliced(state, row, found[row]) for row, p in enumerate(state.problems) if p.task in LISTING}
    stems = {row: stem for row, stem in stems.items() if not state.is_over(stem)}
    state.grow_into(found, [(row, stem, None) for row, stem in stems.items()])
    for row, stem in stems.items():  # the policy has had to read it
        found[row][-1] = replace(found[row][-1], generated=found[row][-1].generated + len(stem.nodes))
    return [[with_cost_of(traces, state.ranked(row, traces)[0])] for row, traces in enumerate(found)]


def _spliced(state: SearchState, row: int, traces: list[Trace]) -> Rollout:
    """The best trace's plan, the step with each object's best box, and the first token of its conclusion."""
    object_of, step_of, places = objects(state.boxes[row]), dict[Box, tuple[int, ...]](), defaultdict(list)
    for trace in traces:
        steps = step_tokens(state.generator, trace.rollout)
        for claim in claims_of(state.generator, trace.rollout):
            if 0 < claim.step < len(steps) - 1:
                step_of.setdefault(claim.box, steps[claim.step])
                places[object_of[claim.box]].append((claim.step - 0.5) / (len(steps) - 2))
    real = real_objects(state.boxes[row], object_of)
    boxes = sorted((b for b in real if b in step_of), key=lambda box: fmean(places[box]))
    best = step_tokens(state.generator, state.ranked(row, traces)[0].rollout)
    steps = [*best[:-1][:1], *dict.fromkeys(step_of[box] for box in boxes), best[-1][:1]]
    stem = state.roots[row].start.extend(token for step in steps for token in step)
    unsampled = [0.0] * len(stem.nodes)
    return Rollout(
        stem.start, stem.leaf, unsampled, unsampled, finished=stem.tokens[-1] in state.generator.backbone.stop_tokens
    )
