"""Detection labels: what the readers return and the builder starts from."""

import re
from dataclasses import dataclass
from pathlib import Path

from georeason.boxes import Box

# DIOR runs these words together.
_JOINED = ("baseball field", "basketball court", "golf field", "ground track field", "storage tank", "tennis court")
_SPACED = {name.replace(" ", ""): name for name in (*_JOINED, "train station")}


def plain_category(name: str) -> str:
    """A class name as it reads in a sentence."""
    words = " ".join(re.sub("[_-]", " ", name.lower()).split())
    return _SPACED.get(words, words)


@dataclass(frozen=True)
class Label:
    category: str
    box: Box
    whole: bool = True  # False if cut by a chip's edge, or marked difficult: it can spoil an expression, never answer


@dataclass(frozen=True)
class LabelledImage:
    path: Path
    labels: list[Label]
