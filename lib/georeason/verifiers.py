"""Verifiers: a yes or no about a crop, from the probabilities of one token and with no generation."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from PIL import Image

from georeason.backbones import Backbone
from georeason.endpoint import Endpoint
from georeason.engine import Tree, hidden_states
from georeason.engine.logprobs import distribution
from georeason.errors import InputError
from georeason.rewards.verifier import Verdict

QUESTION = "Does this image show what the following asks for? {query}\nAnswer yes or no."
LEAD_INS = ("", "<think></think>", "<think></think><answer>")  # for a model that would rather think first


class LocalVerifier:
    """Any backbone. `weights` is entered for each pass, to put an earlier adapter on weights shared with the policy."""

    def __init__(
        self,
        backbone: Backbone,
        question: str = QUESTION,
        weights: Callable[[], AbstractContextManager[None]] = nullcontext,
        token_budget: int = 4096,
    ) -> None:
        self.backbone, self.question, self.weights = backbone, question, weights
        self.rows = max(1, 2 * token_budget // backbone.image_tokens)
        self.lead, self.before, ending = backbone.template("")
        yes, no = (
            {
                backbone.encode_text(space + case(word))[0]
                for space in ("", " ")
                for case in (str.lower, str.title, str.upper)
            }
            for word in ("yes", "no")
        )
        self.yes, self.no = sorted(yes - no), sorted(no - yes)  # a lone space begins both
        opened = ending.rstrip().endswith("<think>")
        endings = [ending + (lead_in.removeprefix("<think>") if opened else lead_in) for lead_in in LEAD_INS]
        blank = [Image.new("RGB", (64, 64), "grey")]
        self.ending = max(endings, key=lambda ending: sum(self._verdicts(blank, ["a ship"], ending)[0]))

    def __call__(self, crops: Sequence[Image.Image], queries: Sequence[str]) -> list[Verdict]:
        batches = (slice(first, first + self.rows) for first in range(0, len(crops), self.rows))
        return [verdict for rows in batches for verdict in self._verdicts(crops[rows], queries[rows], self.ending)]

    @torch.no_grad()
    def _verdicts(self, crops: Sequence[Image.Image], queries: Sequence[str], ending: str) -> list[Verdict]:
        backbone = self.backbone
        asked = (
            backbone.after_image(self.before, self.question.replace("{query}", query), ending) for query in queries
        )
        ends = [
            Tree(self.lead, view).root.extend(ids).leaf for view, ids in zip(backbone.see(crops), asked, strict=True)
        ]
        with self.weights():
            odds = distribution(backbone, hidden_states(backbone, ends), 1.0).double().exp()
        return list(map(Verdict, odds[:, self.yes].sum(1).tolist(), odds[:, self.no].sum(1).tolist()))


@dataclass(frozen=True)
class RemoteVerifier:
    """A failure stops the run. It never becomes a reward."""

    endpoint: Endpoint
    question: str = QUESTION

    def __call__(self, crops: Sequence[Image.Image], queries: Sequence[str]) -> list[Verdict]:
        def message(row: int) -> tuple[str, Image.Image]:
            return self.question.replace("{query}", queries[row]), crops[row]

        rows, verdicts = range(len(crops)), []
        choices = dict(self.endpoint.ask(rows, message, max_tokens=1, logprobs=True, top_logprobs=20))
        for choice in map(choices.__getitem__, rows):
            tokens = choice.logprobs.content[0].top_logprobs if choice.logprobs and choice.logprobs.content else []
            yes, no = (
                sum(math.exp(t.logprob) for t in tokens if t.token.strip().lower() == word) for word in ("yes", "no")
            )
            if not yes + no:
                raise InputError(
                    f"{self.endpoint.url} gave no log-probability for yes or no from {self.endpoint.model}. "
                    "Choose a server that returns logprobs, and a model that answers without thinking first."
                )
            verdicts.append(Verdict(yes, no))
        return verdicts
