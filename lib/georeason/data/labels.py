"""Detection labels: what the readers return and the builder starts from."""

from dataclasses import dataclass
from pathlib import Path

from georeason.boxes import Box


@dataclass(frozen=True)
class Label:
    category: str
    box: Box
    whole: bool = True  # False when a chip's edge cuts it: it can spoil an expression, but never answer one


@dataclass(frozen=True)
class LabelledImage:
    path: Path
    labels: list[Label]
