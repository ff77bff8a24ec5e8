"""Beyond the paper: an answer that is better than any sample, from what a second look has seen in all of them.

A weak policy seldom gets every object right in one trace, and its boxes are a little off. So the second look moves
each box to where it expects the object, and a list or a count is of the objects that any trace has found.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from georeason.data.answers import NO_TARGET, Entity, with_answer
from georeason.data.boxes import Box
from georeason.data.examples import Example, Prediction
from georeason.engine import Branch
from georeason.geosolver.look.claims import claims_of
from georeason.geosolver.look.verifier import Asked, LookScorer, Moved
from georeason.geosolver.search.evidence import Judged, by_evidence, objects, real_objects
from georeason.geosolver.search.sampling import best_of_n
from georeason.geosolver.search.state import SearchState, Trace, with_cost_of
from georeason.geosolver.search.stored import budgets
from georeason.geosolver.verifiers import Scorer
from georeason.support.batching import batches

ROUND, PATIENCE = 4, 2  # adaptive search's traces in a round, and the rounds that must find nothing for it to stop
NEAR = 0.5  # the IoU above which adaptive search takes two boxes for one
LISTING = ("detection", "counting")  # the tasks whose steps list the objects


class Samples(NamedTuple):
    """One question's finished traces."""

    question: Example
    task: str
    traces: Sequence[Branch]
    said: Sequence[Prediction]
    judged: Sequence[Judged]


class Mended(NamedTuple):
    best: int  # the trace that it starts from, and whose reasoning it keeps
    said: Prediction
    tokens: int  # of the encoder, for the further crops


def mend(scorer: Scorer | None, questions: Sequence[Samples]) -> list[Mended]:
    """`scorer` is the second look that has judged them."""
    assert isinstance(scorer, LookScorer)
    bests = [best_of_n(by_evidence(each.task, each.judged)) for each in questions]
    wanted = [_worth_moving(scorer, each, best) for each, best in zip(questions, bests, strict=True)]
    moved, found = iter(scorer.moved([asked for some in wanted for asked in some])), []
    for each, best, some in zip(questions, bests, wanted, strict=True):
        own = {asked.claim.box: next(moved) for asked in some}
        said = _answer(each.task, each.said[best], own) if own else each.said[best]
        found.append(Mended(best, said, sum(box.tokens for box in own.values())))
    return found


def mended_by_budget(state: SearchState, budget: int) -> list[list[Trace]]:
    """Each problem's answer at each of `budgets(budget)`, with all that it cost."""
    found: list[list[Trace]] = [[] for _ in state.roots]
    state.grow_into(found, [(row, root, name) for row, root in enumerate(state.roots) for name in _names(budget)])
    answers = (_mended(state, [traces[:count] for traces in found]) for count in budgets(budget))
    return list(map(list, zip(*answers, strict=True)))


def adaptive_look(state: SearchState, budget: int, least_gain: float = 0.1) -> list[list[Trace]]:
    """Each problem's mended answer, with all that it cost.

    A problem stops once its last rounds have added less than `least_gain` to the summed quality of its objects.
    Grounding wants one object and not all, so it stops after the first round. Boxes will be moved in the end, so one
    that lies near a checked box needs no crop of its own.
    """
    assert isinstance(state.scorer, LookScorer)
    state.scorer = LookScorer(state.scorer.look, state.generator, NEAR)
    found: list[list[Trace]] = [[] for _ in state.roots]
    totals = {row: [-math.inf] * PATIENCE for row in range(len(found))}  # after each round, of the problems that go on
    for names in batches(_names(budget), ROUND):
        state.grow_into(found, [(row, state.roots[row], name) for row in totals for name in names])
        for row, own in list(totals.items()):
            own.append(sum(real_objects(state.boxes[row], objects(state.boxes[row])).values()))
            if state.problems[row].task == "grounding" or own[-1] - own[-1 - PATIENCE] < least_gain:
                del totals[row]
    return [[answer] for answer in _mended(state, found)]


def _names(budget: int) -> list[int | None]:
    """Of the seeds: the greedy trace, then the first traces of `sample`."""
    return [None, *range(budget - 1)]


def _mended(state: SearchState, found: Sequence[Sequence[Trace]]) -> list[Trace]:
    questions = [
        Samples(problem, problem.task, *zip(*((t.rollout, t.prediction, t.judged) for t in traces), strict=True))
        for problem, traces in zip(state.problems, found, strict=True)
    ]
    answers = []
    for traces, (best, said, tokens) in zip(found, mend(state.scorer, questions), strict=True):
        spent = with_cost_of(traces, traces[best])
        answers.append(replace(spent, prediction=said, verified=spent.verified + tokens))
    return answers


def _worth_moving(scorer: LookScorer, samples: Samples, best: int) -> list[Asked]:
    """The boxes of the best answer or, for a list or a count, each object's best box."""
    boxes: set[Box] = {entity["box"] for entity in samples.said[best].entities}
    if samples.task in LISTING:
        object_of = objects({box: quality for trace in samples.judged for box, quality in trace.boxes.items()})
        answered = [box for trace in samples.judged if trace.reply for box in trace.reply.boxes if box in object_of]
        boxes = {object_of[box] for box in (answered if samples.task == "detection" else object_of)}
    traces = samples.traces if samples.task in LISTING else [samples.traces[best]]
    claims = {claim.box: (trace, claim) for trace in traces for claim in claims_of(scorer.generator, trace)}
    return [Asked(samples.question, *pair) for box, pair in claims.items() if box in boxes]


def _answer(task: str, said: Prediction, moved: dict[Box, Moved]) -> Prediction:
    if task not in LISTING:
        entities = [{**e, "box": moved[e["box"]].box} if e["box"] in moved else e for e in said.entities]
        return said.model_copy(update={"entities": entities})
    quality = {each.box: each.quality for each in moved.values()}
    boxes = real_objects(quality, objects(quality))  # the best first
    if task == "counting":
        return said.model_copy(update={"completion": with_answer(said.completion, str(len(boxes)))})
    completion = said.completion if boxes else with_answer(said.completion, NO_TARGET)
    entities = [Entity(role="object", box=box) for box in boxes]
    return said.model_copy(update={"entities": entities, "completion": completion})
