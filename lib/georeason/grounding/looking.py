"""The model's answer for each of some windows: greedy, or the one that a search's samples vote for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from PIL import Image

from georeason.answers import Entity, boxes_of, remap_entities
from georeason.boxes import Box, intersection, iou, is_valid
from georeason.data.examples import Example
from georeason.engine import Rollout, Sampling, grow
from georeason.grounding.matches import Look
from georeason.metrics import THRESHOLD
from georeason.policy import Policy
from georeason.prm import GeoPRM, Reading
from georeason.search.sampling import self_consistency
from georeason.solver import Solver
from georeason.tasks.problems import Reply

TEMPERATURE = 0.8


class Sight(NamedTuple):
    pixels: Image.Image
    window: Box
    query: str


@dataclass(frozen=True)
class Looker:
    policy: Policy
    budget: int = 1
    prm: GeoPRM | None = None

    def __call__(self, sights: Sequence[Sight]) -> list[Look]:
        return self.policy.in_batches(sights, self.budget, self._look)

    def _look(self, sights: Sequence[Sight]) -> list[Look]:
        policy, budget = self.policy, self.budget
        with TemporaryDirectory() as folder:  # models take their images by path
            asked: list[Any] = []
            for number, sight in enumerate(sights):
                sight.pixels.save(path := Path(folder, f"{number}.bmp"))
                own = Example(id="", image=path, query=sight.query, task="grounding", split="test", entities=[])
                asked += [own] * budget
            seeds = [None, *range(1, budget)] * len(sights)  # the first is greedy
            sampling = Sampling(policy.max_new_tokens, TEMPERATURE if budget > 1 else 1.0)
            traces = grow(policy.backbone, policy.ask(asked), sampling, seeds)
            trust = [math.exp(fmean(trace.logprobs)) for trace in traces]
            if self.prm:
                assert isinstance(policy, Solver)
                trust = list(map(min, Reading(self.prm, policy).steps(asked, traces)))
        windows = (sight.window for sight in sights for _ in range(budget))
        looks = list(map(self._placed, asked, traces, windows, trust))
        return [self._chosen(looks[first : first + budget]) for first in range(0, len(looks), budget)]

    def _placed(self, asked: Example, trace: Rollout, window: Box, confidence: float) -> Look:
        """With one subject, then the objects from left to right, all clipped to the window."""
        said = self.policy.prediction(asked, trace)
        moved = remap_entities(said.entities, (0, 0, *trace.leaf.tree.view.size), window)
        subjects, objects = (
            [box for own in boxes_of(moved, role) if is_valid(box := intersection(own, window))]
            for role in ("subject", "object")
        )
        entities = [Entity(role="subject", box=box) for box in subjects[:1]]
        entities += (Entity(role="object", box=box) for box in sorted(set(objects)) if subjects)
        return Look(window, entities, confidence if entities else 0.0, said.completion)

    def _chosen(self, looks: list[Look]) -> Look:
        """A search's confidence is the share of its votes that agree."""
        if len(looks) == 1:
            return looks[0]
        empty = [look for look in looks if not look.entities]
        if 2 * len(empty) > len(looks):
            return empty[0]
        replies = [Reply((look.entities[0]["box"],)) if look.entities else None for look in looks]
        weights = [look.confidence for look in looks] if self.prm else None
        best = looks[self_consistency("grounding", replies, weights)]
        agreeing = sum(iou(reply.boxes[0], best.entities[0]["box"]) >= THRESHOLD for reply in replies if reply)
        return Look(best.window, best.entities, agreeing / len(looks), best.completion)
