"""`rewards.crop` as a reward function: crop each predicted box, and ask a verifier about all crops at once.

Where the paper is silent: confidence is P(yes) / (P(yes) + P(no)), and an answer without a valid box earns 0.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from PIL import Image

from georeason.data.answers import Entity, boxes_of, parse_answer
from georeason.data.boxes import Box
from georeason.data.images import open_image
from georeason.rewards.crop import Parts, Window, area_penalty, window
from georeason.rewards.functions import completion_text
from georeason.settings.remotezero import CropRewardConfig

DEFAULTS = CropRewardConfig()
MAX_ASPECT = 8  # a thinner crop is stretched: processors refuse or mangle slivers


class Verdict(NamedTuple):
    yes: float  # probabilities of the first token
    no: float

    @property
    def confidence(self) -> float:
        return self.yes / (self.yes + self.no) if self.yes + self.no else 0.5


NO_VERDICT = Verdict(0.0, 0.0)  # the verifier would not look at the crop
# From crops and their queries to verdicts. It sees nothing else.
Verifier = Callable[[Sequence[Image.Image], Sequence[str]], list[Verdict]]


def crop(image: Image.Image, part: Window) -> Image.Image:
    cut = image.crop(part)
    least = max(4, max(cut.size) // MAX_ASPECT)  # with three pixels or fewer, a side is mistaken for the colours
    return cut.resize((max(cut.width, least), max(cut.height, least)))


@dataclass(frozen=True)
class CropReward:
    """A reward function with TRL's signature. It reads the columns `image`, a path, and `query`, and no label."""

    verifier: Verifier
    in_pixels: Callable[[Sequence[list[Entity]], Sequence[Path]], list[list[Entity]]]  # from the policy's frame
    padding: float = DEFAULTS.zero_padding
    penalty: float = DEFAULTS.zero_penalty
    free_share: float = DEFAULTS.zero_free_share
    fits: Callable[[Image.Image, Sequence[Box]], list[float]] | None = None  # makes it the tight reward

    def __call__(
        self,
        completions: Sequence[Any],
        image: Sequence[Path],
        query: Sequence[str],
        log_metric: Callable[[str, float], None] = lambda *_: None,
        **_: Any,
    ) -> list[float]:
        answers = self.in_pixels([parse_answer(completion_text(text)).entities for text in completions], image)
        boxes = [next(iter(boxes_of(answer, "subject")), None) for answer in answers]
        return _totals(self.parts(boxes, image, query, log_metric), list(zip(image, query, strict=True)))

    def parts(
        self,
        boxes: Sequence[Box | None],
        paths: Sequence[Path],
        queries: Sequence[str],
        log_metric: Callable[[str, float], None] = lambda *_: None,
    ) -> list[Parts]:
        """For boxes in pixels. All crops go to the verifier together, and equal ones once."""
        rows: dict[Path, dict[int, Box]] = {}
        for row, (box, path) in enumerate(zip(boxes, paths, strict=True)):
            if box:
                rows.setdefault(path, {})[row] = box
        crops: dict[tuple[Path, str, Window], Image.Image] = {}
        found = {}
        for path, drawn in rows.items():
            image = open_image(path)
            windows = {row: part for row, box in drawn.items() if (part := window(box, image.size, self.padding))}
            distinct = list(dict.fromkeys(drawn[row] for row in windows))
            fits = dict(zip(distinct, self.fits(image, distinct), strict=True)) if self.fits and distinct else {}
            for row, part in windows.items():
                if (key := (path, queries[row], part)) not in crops:
                    crops[key] = crop(image, part)
                found[row] = (
                    key,
                    area_penalty(drawn[row], image.size, self.penalty, self.free_share),
                    fits.get(drawn[row]),
                )
        parts = [Parts(0.0, 0.0)] * len(boxes)
        if crops:
            verdicts = dict(zip(crops, self.verifier(list(crops.values()), [key[1] for key in crops]), strict=True))
            log_metric("verdict_mass", fmean(map(sum, verdicts.values())))
            for row, (key, penalty, fit) in found.items():
                parts[row] = Parts(verdicts[key].confidence, penalty, fit, verdicts[key] is not NO_VERDICT)
        return parts


def _totals(parts: Sequence[Parts], questions: Sequence[Hashable]) -> list[float]:
    """A box without a verdict gets the mean of its question's others, so that it is neither favoured nor punished."""
    judged: dict[Hashable, list[float]] = {}
    for sample, question in zip(parts, questions, strict=True):
        if sample.judged:
            judged.setdefault(question, []).append(sample.total)
    return [
        sample.total if sample.judged else fmean(judged.get(question, [0.0]))
        for sample, question in zip(parts, questions, strict=True)
    ]
