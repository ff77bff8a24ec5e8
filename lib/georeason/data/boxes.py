"""Geometry of `(x1, y1, x2, y2)` boxes. x runs right and y runs down."""

import math
from collections.abc import Callable, Sequence

Box = tuple[float, float, float, float]
UNIT_SQUARE: Box = (0, 0, 1, 1)


def is_valid(box: Box) -> bool:
    x1, y1, x2, y2 = box
    return x1 < x2 and y1 < y2 and 0 < area(box) < math.inf


def whole(size: tuple[int, int]) -> Box:
    return 0, 0, size[0], size[1]


def area(box: Box) -> float:
    return max(0, box[2] - box[0]) * max(0, box[3] - box[1])


def centre(box: Box) -> tuple[float, float]:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def intersection(a: Box, b: Box) -> Box:
    return max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])


def hull(a: Box, b: Box) -> Box:
    return min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3])


def gap(a: Box, b: Box) -> float:
    """The shortest distance between two boxes: 0 if they touch."""
    x1, y1, x2, y2 = intersection(a, b)
    return math.hypot(max(0, x1 - x2), max(0, y1 - y2))


def scale(box: Box, x: float, y: float) -> Box:
    return box[0] * x, box[1] * y, box[2] * x, box[3] * y


def zoom(box: Box, factor: float) -> Box:
    """The box with each side `factor` times as long, about the same centre."""
    return around(*centre(box), factor * (box[2] - box[0]), factor * (box[3] - box[1]))


def remap(box: Box, source: Box, target: Box) -> Box:
    """Where `box` lies once the rectangle `source` is stretched onto `target`."""
    x1, y1, x2, y2 = (
        target[axis] + (value - source[axis]) * ((target[axis + 2] - target[axis]) / (source[axis + 2] - source[axis]))
        for value, axis in zip(box, (0, 1, 0, 1), strict=True)
    )
    return x1, y1, x2, y2


def iou(a: Box, b: Box) -> float:
    if a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]:  # most pairs, and several times as quick
        return 0.0
    shared = area(intersection(a, b))
    return shared / (area(a) + area(b) - shared) if shared else 0.0


def assign(predicted: Sequence[Box], true: Sequence[Box], worth: Callable[[float], float]) -> list[tuple[int, int]]:
    """The pairs of indices in the one-to-one assignment with the largest total `worth(IoU)`."""
    if not predicted or not true:
        return []
    if len(predicted) == len(true) == 1:
        return [(0, 0)]
    from scipy.optimize import linear_sum_assignment  # here, since it takes longer than all else that `score` imports

    rows, columns = linear_sum_assignment([[worth(iou(p, t)) for t in true] for p in predicted], maximize=True)
    return list(zip(rows.tolist(), columns.tolist(), strict=True))


def match(predicted: Sequence[Box], true: Sequence[Box], worth: Callable[[float], float]) -> list[float]:
    """The IoUs of that assignment."""
    return [iou(predicted[p], true[t]) for p, t in assign(predicted, true, worth)]


def around(x: float, y: float, width: float, height: float) -> Box:
    """The box with this centre and size."""
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def rounded(box: Box) -> Box:
    """Without the noise that arithmetic leaves."""
    return round(box[0], 2), round(box[1], 2), round(box[2], 2), round(box[3], 2)
