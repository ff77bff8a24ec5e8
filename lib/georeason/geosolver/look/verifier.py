"""The second look as a verifier: a quality for each box, and from those a confidence in each step."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from georeason.data.boxes import Box, intersection, iou, is_valid, whole
from georeason.data.examples import Example
from georeason.engine import Branch, Node
from georeason.engine.policy import Policy
from georeason.geosolver.look.claims import Claim, claims_of, steps_of
from georeason.geosolver.look.crops import Crops, pretrained, tower
from georeason.geosolver.look.head import LookHead, corrected, word_ids
from georeason.rewards.process import box_confidence
from georeason.runs.folders import Run

LOOK = "look.safetensors"
Qualities = dict[Box, float]  # for each box, the IoU with its object that the second look expects
MOVES, SETTLED = 2, 0.9  # a box moves so often at most, and not to where it would overlap itself by this IoU


class Asked(NamedTuple):
    question: Example
    trace: Branch
    claim: Claim


class Shown(NamedTuple):
    image: Path | Image.Image
    size: tuple[int, int]
    box: Box
    words: list[int]  # from `word_ids`


class Moved(NamedTuple):
    box: Box
    quality: float
    tokens: int  # of the encoder, for the places that were tried


@dataclass(frozen=True)
class SecondLook:
    crops: Crops
    head: LookHead

    def moved(self, boxes: Sequence[Shown], features: Tensor) -> list[Moved]:
        """Each box goes to where the head expects its object, for as long as the new crop has a higher quality.

        `features` are those of the boxes' crops.
        """
        said = self.head.expected(features, [each.words for each in boxes])
        best = [Moved(each.box, quality, 0) for each, (quality, *_) in zip(boxes, said, strict=True)]
        edges = {number: values[1:] for number, values in enumerate(said)}  # of the boxes that go on
        for _ in range(MOVES):
            tried = {n: intersection(corrected(best[n].box, edges[n]), whole(boxes[n].size)) for n in edges}
            if not (tried := {n: box for n, box in tried.items() if is_valid(box) and iou(box, best[n].box) < SETTLED}):
                break
            features, tokens = self.crops([(boxes[number].image, box) for number, box in tried.items()])
            said, edges = self.head.expected(features, [boxes[number].words for number in tried]), {}
            for (number, box), (quality, *further) in zip(tried.items(), said, strict=True):
                best[number] = best[number]._replace(tokens=best[number].tokens + tokens)
                if quality > best[number].quality:
                    best[number], edges[number] = best[number]._replace(box=box, quality=quality), further
        return best


def open_crops(
    base: Callable[[], Policy], side: int, encoder: str, layers: int | None, revision: str | None = None
) -> Crops:
    """Without an `encoder`, through the tower of the policy that `base` gives."""
    return Crops(pretrained(encoder, layers, revision) if encoder else tower(base()), side)


def save_look(head: LookHead, crops: dict[str, Any], path: Path) -> None:
    """With the keywords of `open_crops`, so that the file says how its crops are seen."""
    save_file(head.state_dict(), path, {"crops": json.dumps(crops)})


def is_look(run: Run) -> bool:
    return (run.folder / LOOK).is_file()


def stored_look(run: Run, base: Callable[[], Policy]) -> SecondLook:
    weights = load_file(run.folder / LOOK)
    (head := LookHead(*weights["mean"].shape)).load_state_dict(weights)
    with safe_open(run.folder / LOOK, "pt") as file:
        return SecondLook(open_crops(base, **json.loads(file.metadata()["crops"])), head)


class LookScorer:
    """A second look following one generator's traces. It takes a box's crop once for each question.

    A box that overlaps a cropped one by an IoU above `near` gets no crop: that one stands for it, also when it moves.
    """

    def __init__(self, look: SecondLook, generator: Policy, near: float = 1) -> None:
        self.look, self.generator, self.near = look, generator, near
        self._features: dict[tuple[Node, Box], Tensor] = {}
        self._cropped = defaultdict[Node, list[Box]](list)  # by question
        self._stand_ins: dict[tuple[Node, Box], Box] = {}  # for each claimed box, the cropped one
        self._claims: dict[Node, dict[Claim, float]] = {}  # by a trace's last token
        self._unpaid: dict[Node, int] = {}

    def steps(self, problems: Sequence[Example], traces: Sequence[Branch]) -> list[list[float]]:
        """A step's confidence is that in its worst new box, or 1 if it has none."""
        self._check(problems, traces)
        found = [[1.0] * len(steps_of(self.generator, trace)) for trace in traces]
        for steps, trace in zip(found, traces, strict=True):
            for claim, quality in self._claims[trace.leaf].items():
                steps[claim.step] = min(steps[claim.step], box_confidence(quality))
        return found

    def boxes(self, trace: Branch) -> Qualities:
        """Of a trace that `steps` has read."""
        return {claim.box: quality for claim, quality in self._claims[trace.leaf].items()}

    def new_tokens(self, trace: Branch) -> int:
        """The encoder's tokens for the crops that this trace was the first to need. They are counted once."""
        return self._unpaid.pop(trace.leaf, 0)

    def moved(self, asked: Sequence[Asked]) -> list[Moved]:
        """Boxes of traces that `steps` has read."""
        boxes = [
            Shown(q.image, t.leaf.tree.view.size, self._stand_ins[t.start, claim.box], word_ids(claim.words, q.query))
            for q, t, claim in asked
        ]
        return self.look.moved(boxes, self._stacked(asked)) if asked else []

    def _check(self, problems: Sequence[Example], traces: Sequence[Branch]) -> None:
        fresh = {
            t.leaf: (problem, t) for problem, t in zip(problems, traces, strict=True) if t.leaf not in self._claims
        }
        asked = [Asked(problem, t, claim) for problem, t in fresh.values() for claim in claims_of(self.generator, t)]
        self._claims |= {leaf: {} for leaf in fresh}
        unseen: dict[tuple[Node, Box], tuple[Path, Node]] = {}
        for problem, trace, claim in asked:
            if (key := (trace.start, claim.box)) not in self._stand_ins:
                self._stand_ins[key] = self._stand_in(*key)
                if self._stand_ins[key] == claim.box:
                    self._cropped[trace.start].append(claim.box)
                    unseen[key] = problem.image, trace.leaf
        if unseen:
            features, tokens = self.look.crops([(image, box) for (_, box), (image, _) in unseen.items()])
            self._features.update(zip(unseen, features, strict=True))
            for _, leaf in unseen.values():
                self._unpaid[leaf] = self._unpaid.get(leaf, 0) + tokens
        words = [word_ids(claim.words, problem.query) for problem, _, claim in asked]
        said = self.look.head.expected(self._stacked(asked), words) if asked else []
        for (_, trace, claim), (quality, *_) in zip(asked, said, strict=True):
            self._claims[trace.leaf][claim] = quality

    def _stand_in(self, question: Node, box: Box) -> Box:
        nearest = max(self._cropped[question], key=partial(iou, box), default=box) if self.near < 1 else box
        return nearest if iou(box, nearest) > self.near else box

    def _stacked(self, asked: Sequence[Asked]) -> Tensor:
        return torch.stack([self._features[t.start, self._stand_ins[t.start, claim.box]] for _, t, claim in asked])
