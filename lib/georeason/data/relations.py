"""Which relations among labelled objects can be said without ambiguity.

Each relation has two readings. A fact is kept when exactly one assignment of boxes satisfies the
loose reading, which any reader might accept, and that assignment also satisfies the clear one.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, combinations_with_replacement, islice, product

from georeason.boxes import Box, centre, gap
from georeason.data.labels import Label

DIRECTIONS = {"left": (0, -1), "right": (0, 1), "above": (1, -1), "below": (1, 1)}  # axis, sign
EXTREMES = {"leftmost": "left", "rightmost": "right", "topmost": "above", "bottommost": "below"}
DISTANCE_MARGIN = 1.25  # the runner-up is this many times farther, or nearer


@dataclass(frozen=True)
class Fact:
    subject: Label
    relation: str
    objects: tuple[Label, ...]
    extreme: str = ""  # what tells the object from its own look-alikes, such as "leftmost"


def facts(labels: Sequence[Label]) -> list[Fact]:
    kinds: dict[str, list[Label]] = {}
    for label in labels:
        kinds.setdefault(label.category, []).append(label)
    found: list[Fact] = []
    for subjects, objects in product(kinds.values(), repeat=2):
        found += _directions(subjects, objects)
        found += _distances(subjects, objects)
    for subjects, ends in product(kinds.values(), combinations_with_replacement(kinds.values(), 2)):
        found += _between(subjects, *ends)
    return [fact for fact in found if all(label.whole for label in (fact.subject, *fact.objects))]


def _lead(a: Box, b: Box, direction: str) -> float:
    """How far a's centre lies in `direction` from b's, in units of their mean extent that way."""
    axis, sign = DIRECTIONS[direction]
    extent = (a[axis + 2] - a[axis] + b[axis + 2] - b[axis]) / 2
    return sign * (centre(a)[axis] - centre(b)[axis]) / extent


def _directions(subjects: list[Label], objects: list[Label]) -> Iterator[Fact]:
    for direction, (axis, _) in DIRECTIONS.items():
        pairs = ((s, o) for s in subjects for o in objects if s is not o)
        loose = list(islice(((s, o) for s, o in pairs if _lead(s.box, o.box, direction) > -0.25), 2))
        if len(loose) == 1:
            subject, landmark = loose[0]
            offset = [abs(a - b) for a, b in zip(centre(subject.box), centre(landmark.box), strict=True)]
            if _lead(subject.box, landmark.box, direction) > 0.5 and offset[axis] > offset[1 - axis] / 2:
                yield Fact(subject, direction, (landmark,))


def nameable(objects: list[Label]) -> Iterator[tuple[Label, str]]:
    """The objects that can be named by themselves: the only one of a kind, or an extreme one."""
    if len(objects) == 1:
        yield objects[0], ""
        return
    for extreme, direction in EXTREMES.items():
        axis, sign = DIRECTIONS[direction]
        first = max(objects, key=lambda label: sign * centre(label.box)[axis])
        if all(_lead(first.box, other.box, direction) > 0.5 for other in objects if other is not first):
            yield first, extreme


def _distances(subjects: list[Label], objects: list[Label]) -> Iterator[Fact]:
    for landmark, extreme in nameable(objects):
        rivals = [subject for subject in subjects if subject is not landmark]
        if len(rivals) < 2:
            continue
        distances = {rival: math.dist(centre(rival.box), centre(landmark.box)) for rival in rivals}
        gaps = {rival: gap(rival.box, landmark.box) for rival in rivals}
        rivals.sort(key=distances.__getitem__)
        # Readers measure between centres or between edges, so both must agree.
        near, far = rivals[0], rivals[-1]
        if distances[rivals[1]] > DISTANCE_MARGIN * distances[near] and gaps[near] == min(gaps.values()):
            yield Fact(near, "nearest", (landmark,), extreme)
        if distances[far] > DISTANCE_MARGIN * distances[rivals[-2]] and gaps[far] == max(gaps.values()):
            yield Fact(far, "farthest", (landmark,), extreme)


def _lies_between(subject: Label, a: Label, b: Label, along: float, aside: float) -> bool:
    """Whether the subject is within `along` and `aside` of the midpoint, in lengths of the line a-b."""
    point, start, end = (complex(*centre(label.box)) for label in (subject, a, b))
    if start == end:
        return False
    offset = (point - start) / (end - start) - 0.5
    return abs(offset.real) < along and abs(offset.imag) < aside


def _between(subjects: list[Label], firsts: list[Label], seconds: list[Label]) -> Iterator[Fact]:
    ends = combinations(firsts, 2) if firsts is seconds else product(firsts, seconds)
    triples = ((s, a, b) for a, b in ends for s in subjects if s is not a and s is not b)
    loose = list(islice((triple for triple in triples if _lies_between(*triple, along=0.5, aside=0.4)), 2))
    if len(loose) == 1 and _lies_between(*loose[0], along=0.3, aside=0.2):
        subject, a, b = loose[0]
        yield Fact(subject, "between", tuple(sorted((a, b), key=lambda label: centre(label.box))))
