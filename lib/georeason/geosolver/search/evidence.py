"""Ranking traces by a second look. The checked boxes of all of them show what objects the image has."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from georeason.data.boxes import Box, iou
from georeason.geosolver.look.verifier import Qualities
from georeason.geosolver.search.sampling import votes
from georeason.geosolver.tasks.outcomes import plain
from georeason.geosolver.tasks.problems import BOX_TASKS, Reply
from georeason.rewards.process import box_confidence

SAME = 0.15  # boxes that overlap by more than this IoU are of one object
REAL = 0.35  # the quality that an object's best box must have for it to count
Rank = tuple[float, float]  # a score, and what breaks its ties


class Judged(NamedTuple):
    """What a search knows of a trace."""

    reply: Reply | None
    score: float  # the verifier's, from its steps
    boxes: Qualities  # a second look's
    over: bool = True


def objects(boxes: Qualities) -> dict[Box, Box]:
    """For each box, the best box of its object."""
    best: dict[Box, Box] = {}
    leaders: list[Box] = []
    for box in sorted(boxes, key=boxes.__getitem__, reverse=True):
        nearest = max(leaders, key=lambda leader: iou(box, leader), default=box)
        best[box] = nearest if iou(box, nearest) > SAME else box
        if best[box] == box:
            leaders.append(box)
    return best


def real_objects(boxes: Qualities, object_of: dict[Box, Box]) -> Qualities:
    """The best box of each object that counts. `object_of` is what `objects` gives for the boxes."""
    return {box: boxes[box] for box in object_of.values() if boxes[box] > REAL}


def by_evidence(task: str, traces: Sequence[Judged], seen: Qualities | None = None) -> list[Rank]:
    """How well each trace fits the objects that any of them, or the boxes `seen` before, have found.

    In grounding, a box's quality counts with the share of traces that chose its object: a crop cannot show which
    look-alike is meant. A list of boxes earns its expected F1, so an omission costs as a wrong box does. A count must
    be that of the objects. Any other answer is voted on, with that F1 as each trace's weight.
    """
    quality = (seen or {}) | {box: value for trace in traces for box, value in trace.boxes.items()}
    object_of = objects(quality)
    count = len(real_objects(quality, object_of))
    listed = [list(t.reply.boxes) if t.reply and task in BOX_TASKS else list(t.boxes) for t in traces]
    listed = [boxes[-1:] for boxes in listed] if task == "grounding" else listed
    found = [
        {object_of[b]: quality[b] for b in sorted(quality.keys() & boxes, key=quality.__getitem__)} for boxes in listed
    ]
    chosen = Counter(name for each in found for name in each)

    def fit(boxes: list[Box], best: Qualities) -> float:
        if task == "grounding":
            return sum(value * (chosen[name] / len(traces)) ** 0.5 for name, value in best.items())
        hits = sum(box_confidence(value) * (chosen[name] / len(traces)) ** 0.25 for name, value in best.items())
        return 2 * hits / (len(boxes) + count) if boxes or count else 1.0

    fits, replies = list(map(fit, listed, found)), [trace.reply for trace in traces]
    support = votes(task, replies, [value + 1e-3 for value in fits])

    def rank(trace: Judged, fit: float, support: float) -> Rank:
        if not trace.reply:
            return (-float("inf") if trace.over else fit), 0.0
        if task in BOX_TASKS:
            return fit, support
        if task == "counting" and quality and (said := plain(trace.reply.text)).isdecimal():
            return fit - abs(float(said) - count), support
        return support / sum(value + 1e-3 for value, reply in zip(fits, replies, strict=True) if reply) * fit, support

    return list(map(rank, traces, fits, support))
