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

from georeason.data.answers import Entity
from georeason.data.boxes import Box, area, centre, hull, intersection

SAME = 0.5  # of the smaller box, since a window's edge may have cut it
HELD = 0.75  # of each box of an answer, inside a window that holds it
DOUBT = 1.0  # windows that are taken to have seen nothing, so that one alone is never sure


@dataclass(frozen=True)
class WindowPrediction:
    """One window's answer, in pixels of the scene. The subject comes first."""

    window: Box
    entities: list[Entity]
    confidence: float
    completion: str

    @cached_property
    def extent(self) -> Box:
        return reduce(hull, (entity["box"] for entity in self.entities))

    def holds(self, other: "WindowPrediction") -> bool:
        return all(area(intersection(e["box"], self.window)) >= HELD * area(e["box"]) for e in other.entities)


def matches(predictions: Sequence[WindowPrediction], side: int) -> list[WindowPrediction]:
    """The distinct answers, best first. Their confidence counts the windows that hold them and disagree."""
    groups = _groups([prediction for prediction in predictions if prediction.entities], side)
    windows, merged = _index([prediction.window for prediction in predictions]), list(map(_merged, groups))
    said = {prediction.window: number for number, group in enumerate(groups) for prediction in group}
    scored = []
    for number, (group, match) in enumerate(zip(groups, merged, strict=True)):
        near = (predictions[i] for i in windows.query_ball_point(centre(match.extent), side, p=np.inf))
        votes = Counter(said.get(p.window) for p in near if p.holds(match) or said.get(p.window) == number)
        empty, share = votes.pop(None, 0), 1.0
        for other, against in votes.items():
            if other is not None and other != number and not _same(match.entities[:1], merged[other].entities[:1]):
                won = DOUBT + sum(prediction.holds(merged[other]) for prediction in group)
                share = min(share, won / (won + against))
        presence = sum(prediction.confidence for prediction in group) / (len(group) + empty + DOUBT)
        scored.append(replace(match, confidence=presence * share))
    return sorted(scored, key=lambda match: -match.confidence)


def distinct_subjects(found: Sequence[WindowPrediction], side: int) -> list[WindowPrediction]:
    """The best match for each subject."""
    return [group[0] for group in _groups(found, side, entities=1)]


def merged_subjects(predictions: Sequence[WindowPrediction], side: int) -> list[WindowPrediction]:
    """One for each subject that they name, the surest first."""
    return list(map(_merged, _groups(predictions, side, entities=1)))


def among_found(
    predictions: Sequence[WindowPrediction], found: Sequence[WindowPrediction], side: int
) -> list[WindowPrediction]:
    """Those whose answer is one of these matches."""
    index = _index([match.extent for match in found])
    near = (index.query_ball_point(centre(p.extent), side / 2, p=np.inf) for p in predictions)
    pairs = zip(predictions, near, strict=True)
    return [p for p, others in pairs if any(_same(p.entities, found[i].entities) for i in others)]


def _groups(
    predictions: Sequence[WindowPrediction], side: int, entities: int | None = None
) -> list[list[WindowPrediction]]:
    """The surest prediction starts a group, and takes the others whose first `entities` are the same."""
    predictions = sorted(predictions, key=lambda prediction: -prediction.confidence)
    subjects = _index([prediction.entities[0]["box"] for prediction in predictions])
    left, groups = set(range(len(predictions))), []
    for number, first in enumerate(predictions):
        if number in left:
            near = left.intersection(subjects.query_ball_point(subjects.data[number], side / 2, p=np.inf))
            alike = sorted(i for i in near if _same(first.entities[:entities], predictions[i].entities[:entities]))
            left.difference_update(alike)
            groups.append([predictions[i] for i in alike])
    return groups


def _same(ours: Sequence[Entity], theirs: Sequence[Entity]) -> bool:
    pairs = ((a["box"], b["box"]) for a, b in zip(ours, theirs, strict=False))
    return len(ours) == len(theirs) and all(area(intersection(a, b)) >= SAME * min(area(a), area(b)) for a, b in pairs)


def _merged(group: Sequence[WindowPrediction]) -> WindowPrediction:
    """Each edge is the median of the group's, which outvotes the windows that cut it."""
    boxes = np.median([[entity["box"] for entity in prediction.entities] for prediction in group], axis=0).tolist()
    entities = [Entity(role=e["role"], box=tuple(box)) for e, box in zip(group[0].entities, boxes, strict=True)]
    return replace(group[0], entities=entities)


def _index(boxes: Sequence[Box]) -> KDTree:
    return KDTree(np.reshape([centre(box) for box in boxes], (-1, 2)))
