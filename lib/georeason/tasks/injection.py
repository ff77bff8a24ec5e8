"""Hallucination injection: a true trace with one visual error, and everything after it made to agree.

Only the image may reveal an error. So a moved box keeps its size, its order among the evidence, and its
distance from touching the others, and an invented box borrows a true one's size.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from georeason.answers import find_written_boxes, map_written_boxes, write_box
from georeason.boxes import Box, area, centre, intersection, iou
from georeason.data.labels import Label
from georeason.tasks.posing import MAX_EVIDENCE, asks_where, conclude, left_to_right
from georeason.tasks.problems import Problem
from georeason.tasks.traces import PIXELS, true_trace, write_trace

KINDS = ("jitter", "displacement", "omission", "addition", "attribute")
BOX_KINDS = KINDS[:2]
JITTER, REPEAT = (0.1, 0.5), (0.3, 0.9)  # the IoU with its source of a jittered box, and of one counted twice
TRIES = 60
Size = tuple[int, int]


def corrupt(problem: Problem, size: Size, kind: str, classes: Sequence[str], rng: random.Random) -> str | None:
    """The trace in pixels, or None if this problem cannot have this kind of error."""
    if problem.labels and not problem.think:
        wrong = _wrong_evidence(problem, size, kind, classes, rng)
        if wrong is None:
            return None
        return write_trace(problem, size, wrong, conclude(problem.task, problem.query, wrong, size))
    # Reasoning that was not built here: a box can still be moved wherever it is written.
    trace = true_trace(problem, size)
    named = [Label("", box) for box in dict.fromkeys(find_written_boxes(trace))]
    moved = _moved(named, named, size, kind, (), rng) if kind in BOX_KINDS and named else None
    if not moved:
        return None
    places = {old.box: new.box for old, new in zip(named, moved, strict=True)}
    return map_written_boxes(trace, lambda box: write_box(places[box], PIXELS))


def _wrong_evidence(
    problem: Problem, size: Size, kind: str, classes: Sequence[str], rng: random.Random
) -> list[Label] | None:
    evidence, task = problem.evidence, problem.task
    if kind in BOX_KINDS:
        axes = (0, 1) if task == "grounding" else (0,)  # a relation in the query must still seem to hold
        return _moved(evidence, problem.labels, size, kind, axes, rng) if evidence else None
    if kind == "attribute" and task == "grounding":  # a look-alike, of which the query does not hold
        alike = [label for label in problem.labels if label.category == evidence[-1].category and label not in evidence]
        return [*evidence[:-1], rng.choice(alike)] if alike else None
    if kind == "attribute":
        others = [name for name in classes if evidence and name != evidence[0].category]
        if problem.category or not others:  # the query names the class
            return None
        other = rng.choice(others)
        return [replace(label, category=other) for label in evidence]
    if task == "grounding" or asks_where(problem.query):
        return None
    least, most = (0, 1) if task == "vqa" else (1, MAX_EVIDENCE)
    if kind == "omission":
        left_out = rng.choice(evidence) if len(evidence) > least else None
        return [label for label in evidence if label is not left_out] if left_out else None
    if len(evidence) >= most:
        return None
    if evidence and rng.random() < 0.5:  # counted twice, a little aside
        twice = rng.choice(evidence)
        again = next(_nearby(twice.box, size, rng, REPEAT), None)
        return again and left_to_right([*evidence, replace(twice, box=again)])
    model = Label(problem.category or evidence[0].category, rng.choice(evidence or problem.labels).box)
    for box in _elsewhere(model.box, size, rng):
        if not _overlaps(box, [label for label in problem.labels if label.category == model.category]):
            return left_to_right([*evidence, replace(model, box=box)])
    return None


def _moved(
    evidence: Sequence[Label], labels: Sequence[Label], size: Size, kind: str, axes: Sequence[int], rng: random.Random
) -> list[Label] | None:
    source = rng.choice(evidence)
    others = [label for label in evidence if label is not source]
    alike = [label for label in labels if label.category == source.category]

    def order(box: Box) -> list[bool]:
        return [centre(box)[axis] < centre(other.box)[axis] for other in others for axis in axes]

    candidates: Callable[[Box, Size, random.Random], Iterator[Box]] = _nearby if kind == "jitter" else _elsewhere
    for box in candidates(source.box, size, rng):
        wrong = (
            all(iou(box, label.box) < JITTER[1] for label in alike) if kind == "jitter" else not _overlaps(box, alike)
        )
        if wrong and order(box) == order(source.box) and _overlaps(box, others) <= _overlaps(source.box, others):
            return [replace(label, box=box) if label is source else label for label in evidence]
    return None


def _nearby(box: Box, size: Size, rng: random.Random, overlap: tuple[float, float] = JITTER) -> Iterator[Box]:
    for _ in range(TRIES):
        x, y = (round(rng.uniform(-1, 1) * (box[axis + 2] - box[axis])) for axis in (0, 1))
        moved = (box[0] + x, box[1] + y, box[2] + x, box[3] + y)
        if overlap[0] <= iou(moved, box) <= overlap[1] and intersection(moved, (0, 0, *size)) == moved:
            yield moved


def _elsewhere(box: Box, size: Size, rng: random.Random) -> Iterator[Box]:
    width, height = box[2] - box[0], box[3] - box[1]
    for _ in range(TRIES):
        x, y = rng.randint(0, max(0, int(size[0] - width))), rng.randint(0, max(0, int(size[1] - height)))
        yield x, y, x + width, y + height


def _overlaps(box: Box, labels: Sequence[Label]) -> bool:
    return any(area(intersection(box, label.box)) for label in labels)
