"""From the answers of overlapping windows to matches in the scene.

A window can be right about what it sees and wrong about the scene: the farthest ship may lie just outside it.
So two answers are compared only in the windows that hold both.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
from scipy.spatial import KDTree

from georeason.answers import Entity
from georeason.boxes import Box, area, centre, hull, intersection

SAME = 0.5  # of the smaller box, since a window's edge may have cut it
HELD = 0.75  # of each box of an answer, inside a window that holds it
DOUBT = 1.0  # windows that are taken to have seen nothing, so that one alone is never sure


@dataclass(frozen=True)
class Look:
    """One window's answer, in pixels of the scene. The subject comes first."""

    window: Box
    entities: list[Entity]
    confidence: float
    completion: str

    @cached_property
    def extent(self) -> Box:
        return reduce(hull, (entity["box"] for entity in self.entities))

    def holds(self, other: "Look") -> bool:
        return all(area(intersection(e["box"], self.window)) >= HELD * area(e["box"]) for e in other.entities)


def matches(looks: Sequence[Look], side: int) -> list[Look]:
    """The distinct answers, best first. Their confidence counts the windows that hold them and disagree."""
    groups, windows = _groups([look for look in looks if look.entities], side), _index([look.window for look in looks])
    merged = [_merged(group) for group in groups]
    said = {look.window: number for number, group in enumerate(groups) for look in group}
    scored = []
    for number, (group, own) in enumerate(zip(groups, merged, strict=True)):
        near = (looks[i] for i in windows.query_ball_point(centre(own.extent), side, p=np.inf))
        holding = [look for look in near if look.holds(own) or said.get(look.window) == number]
        rivals = Counter(said.get(look.window) for look in holding)
        empty, share = rivals.pop(None, 0), 1.0
        for rival, against in rivals.items():
            if rival is not None and rival != number and not _same(own.entities[:1], merged[rival].entities[:1]):
                share = min(share, (won := DOUBT + sum(look.holds(merged[rival]) for look in group)) / (won + against))
        presence = sum(look.confidence for look in group) / (len(group) + empty + DOUBT)
        scored.append(replace(own, confidence=presence * share))
    return sorted(scored, key=lambda look: -look.confidence)


def distinct_subjects(found: Sequence[Look], side: int) -> list[Look]:
    """The best match for each subject."""
    return [group[0] for group in _groups(found, side, entities=1)]


def _groups(looks: Sequence[Look], side: int, entities: int | None = None) -> list[list[Look]]:
    """The surest look leads a group, and takes the others whose first `entities` are the same."""
    looks = sorted(looks, key=lambda look: -look.confidence)
    subjects, left, groups = _index([look.entities[0]["box"] for look in looks]), set(range(len(looks))), []
    for number, first in enumerate(looks):
        if number in left:
            near = left.intersection(subjects.query_ball_point(subjects.data[number], side / 2, p=np.inf))
            alike = sorted(i for i in near if _same(first.entities[:entities], looks[i].entities[:entities]))
            left.difference_update(alike)
            groups.append([looks[i] for i in alike])
    return groups


def _same(ours: Sequence[Entity], theirs: Sequence[Entity]) -> bool:
    pairs = ((a["box"], b["box"]) for a, b in zip(ours, theirs, strict=False))
    return len(ours) == len(theirs) and all(area(intersection(a, b)) >= SAME * min(area(a), area(b)) for a, b in pairs)


def _merged(group: Sequence[Look]) -> Look:
    """Each edge is the median of the group's, which outvotes the windows that cut it."""
    boxes = np.median([[entity["box"] for entity in look.entities] for look in group], axis=0).tolist()
    entities = [Entity(role=e["role"], box=tuple(box)) for e, box in zip(group[0].entities, boxes, strict=True)]
    return replace(group[0], entities=entities)


def _index(boxes: Sequence[Box]) -> KDTree:
    return KDTree(np.reshape([centre(box) for box in boxes], (-1, 2)))
