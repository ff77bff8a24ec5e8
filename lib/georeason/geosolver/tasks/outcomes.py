"""A reply's outcome, from 0 to 1. It is the reward, and it also measures how far two replies agree."""

import re
from collections.abc import Sequence
from functools import lru_cache

from sacrebleu import BLEU

from georeason.data.boxes import Box, iou
from georeason.evaluation.metrics import hits
from georeason.geosolver.tasks.problems import Reply

CORRECT = {"grounding": 0.5, "captioning": 0.5}  # the least outcome that counts as correct; otherwise 1
NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_SENTENCE_BLEU = BLEU(lowercase=True, effective_order=True)


def outcome(task: str, said: Reply | None, truths: Sequence[Reply]) -> float:
    """IoU for grounding, F1 for detection, smoothed sentence BLEU for captioning, and otherwise a match."""
    if said is None:
        return 0.0
    if task == "grounding":
        return iou(said.boxes[0], truths[0].boxes[0])
    if task == "detection":
        return f1(tuple(said.boxes), tuple(truths[0].boxes))
    if task == "captioning":
        return _sentence_bleu(said.text, tuple(truth.text for truth in truths))
    return float(any(plain(said.text) == plain(truth.text) for truth in truths))


def is_correct(task: str, value: float) -> bool:
    return value >= CORRECT.get(task, 1.0)


@lru_cache(maxsize=2**15)  # votes compare the same pairs of replies at every step and budget
def f1(said: tuple[Box, ...], true: tuple[Box, ...]) -> float:
    """At IoU 0.5. One image's AP would not charge for wrong boxes written last."""
    return 2 * hits(said, true) / (len(said) + len(true)) if said or true else 1.0


@lru_cache(maxsize=4096)
def plain(text: str) -> str:
    """Without letter case, punctuation or articles, and with small numbers as digits."""
    words = re.findall(r"\d+\.\d+|[^\W_]+", text.lower())
    kept = [word for word in words if word not in ("a", "an", "the")] or words
    return " ".join(str(NUMBERS.index(word)) if word in NUMBERS else word for word in kept)


@lru_cache(maxsize=4096)
def _sentence_bleu(text: str, references: tuple[str, ...]) -> float:
    return min(1.0, _SENTENCE_BLEU.sentence_score(text, references).score / 100)
