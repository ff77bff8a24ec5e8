"""Where to look in a scene that is larger than the model sees at once."""

import math
from itertools import product

import numpy as np

from georeason.data.boxes import Box, centre

OVERLAP = 0.5
PLACEMENTS = 3  # of the further windows around an answer, along each axis


def grid(size: tuple[int, int], side: int, overlap: float = OVERLAP) -> list[Box]:
    """Windows that cover the scene row by row, each overlapping its neighbours by at least this share."""
    slacks = [max(0, length - side) for length in size]
    xs, ys = (np.linspace(0, slack, 1 + math.ceil(slack / (side * (1 - overlap)))) for slack in slacks)
    return [_window(x, y, size, side) for y, x in product(ys, xs)]


def around(box: Box, size: tuple[int, int], side: int) -> list[Box]:
    """Windows that hold the box, from one extreme to the other: each shows other surroundings."""
    xs, ys = (np.linspace(box[axis + 2] - side, box[axis], PLACEMENTS) for axis in (0, 1))
    return list(dict.fromkeys(_window(x, y, size, side) for y, x in product(ys, xs)))


def centred(box: Box, size: tuple[int, int], side: int) -> Box:
    x, y = centre(box)
    return _window(x - side / 2, y - side / 2, size, side)


def _window(x: float, y: float, size: tuple[int, int], side: int) -> Box:
    left, top = (max(0, min(round(at), length - side)) for at, length in zip((x, y), size, strict=True))
    return left, top, min(left + side, size[0]), min(top + side, size[1])
