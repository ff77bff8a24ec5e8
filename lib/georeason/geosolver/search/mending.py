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
from georeason.engine import Branch, Rollout, Sampling
from georeason.geosolver.look.claims import claims_of
from georeason.geosolver.look.verifier import Asked, LookScorer, Moved
from georeason.geosolver.search.evidence import Judged, by_evidence, objects, real_objects
from georeason.geosolver.search.sampling import best_of_n
from georeason.geosolver.search.state import SearchState, Trace, with_cost_of
from georeason.geosolver.search.stored import budgets
from georeason.geosolver.solver import Solver
from georeason.geosolver.tasks.traces import SO
from georeason.geosolver.verifiers import Scorer
from georeason.support.batching import batches

ROUND, PATIENCE = 4, 3  # adaptive search's traces in a round, and the rounds that must find nothing for it to stop
EXPLORING = 1.2  # the least temperature of its later rounds
NEAR = 0.5  # the IoU above which adaptive search takes two boxes for one
HOPELESS = 0.05  # the quality up to which a listed box is not worth moving
LISTING = ("detection", "counting")  # the tasks whose steps list the objects


class Samples(NamedTuple):
    """One question's traces. The first is finished; others may have stopped before their conclusion."""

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
    bests = [best_of_n(by_evidence(each.task, [t._replace(over=True) for t in each.judged])) for each in questions]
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

    The first round gives whole traces. Only a list or a count gets later rounds, which look for objects that were
    missed: they go on from the first trace's plan, at a higher temperature, and stop before the conclusion if no
    answer is needed. They end once the last few have added less than `least_gain` to the objects' summed quality.
    Boxes will be moved in the end, so one that lies near a checked box needs no crop of its own.
    """
    assert isinstance(state.scorer, LookScorer)
    state.scorer = LookScorer(state.scorer.look, state.generator, NEAR)
    found: list[list[Trace]] = [[] for _ in state.roots]
    first, *later = batches(_names(budget), ROUND)
    state.grow_into(found, [(row, root, name) for row, root in enumerate(state.roots) for name in first])
    whole = Sampling(state.generator.max_new_tokens, max(state.temperature, EXPLORING))
    samplings = {False: whole, True: replace(whole, pause_after=conclusion_starts(state.generator))}
    totals = {row: [-math.inf] * PATIENCE for row, problem in enumerate(state.problems) if problem.task in LISTING}
    plans = {row: _plan(state, found[row][0].rollout) for row in totals}
    for names in later:
        for row, own in list(totals.items()):
            own.append(sum(real_objects(state.boxes[row], objects(state.boxes[row])).values()))
            if own[-1] - own[-1 - PATIENCE] < least_gain:
                del totals[row]
        for brief, sampling in samplings.items():
            rows = [row for row in totals if _every_box_counts(state.problems[row], state.problems[row].task) == brief]
            state.grow_into(found, [(row, plans[row], name) for row in rows for name in names], sampling)
    return [[answer] for answer in _mended(state, found)]


def _every_box_counts(question: Example, task: str) -> bool:
    """Whether a box of the reasoning is as good as one of an answer.

    If a list is of less than a whole class, the reasoning may box other objects, and a crop cannot tell them apart.
    """
    return task == "counting" or (task == "detection" and bool(getattr(question, "category", None)))


def conclusion_starts(solver: Solver) -> frozenset[int]:
    """The token that opens a trace's last line, if the tokenizer has one for that word. Prose has none."""
    first = solver.backbone.encode_reply(SO, continues=True)[:1]
    return frozenset(first if solver.backbone.decode(first).strip() == SO.strip() and not solver.in_prose else ())


def _plan(state: SearchState, trace: Rollout) -> Rollout:
    """Its steps before the first that has a box. Without boxes, it is empty."""
    return state.before_step(trace, min((claim.step for claim in claims_of(state.generator, trace)), default=0))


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
        quality = {box: value for trace in samples.judged for box, value in trace.boxes.items()}
        object_of = objects(quality)
        answered = [box for trace in samples.judged if trace.reply for box in trace.reply.boxes if box in object_of]
        boxes = {
            object_of[box] for box in (object_of if _every_box_counts(samples.question, samples.task) else answered)
        }
        boxes = {box for box in boxes if quality[box] > HOPELESS} or boxes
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
