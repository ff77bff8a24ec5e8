"""Verifiers: a yes or no about a crop, from the probabilities of one token and with no generation."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from PIL import Image

from georeason.backbones import Backbone
from georeason.engine import Tree, hidden_states, see
from georeason.engine.logprobs import distribution
from georeason.remotezero.reward import NO_VERDICT, Verdict
from georeason.support.batching import batches
from georeason.support.endpoint import Endpoint, Reply
from georeason.support.errors import InputError

QUESTION = "Does this image show what the following asks for? {query}\nAnswer yes or no."
OPENINGS = ("", "<think></think>", "<think></think><answer>")  # for a model that would rather think first
LEAST_MASS = 0.1  # of yes and no together, in a remote verdict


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
        self.prefix, self.before, ending = backbone.template("")
        yes, no = _first_tokens(backbone, "yes"), _first_tokens(backbone, "no")
        self.yes, self.no = sorted(yes - no), sorted(no - yes)  # a lone space begins both
        opened = ending.rstrip().endswith("<think>")
        endings = [ending + (opening.removeprefix("<think>") if opened else opening) for opening in OPENINGS]
        blank = [Image.new("RGB", (64, 64), "grey")]
        self.ending = max(endings, key=lambda ending: sum(self._verdicts(blank, ["a ship"], ending)[0]))

    def __call__(self, crops: Sequence[Image.Image], queries: Sequence[str]) -> list[Verdict]:
        pairs = zip(batches(crops, self.rows), batches(queries, self.rows), strict=True)
        return [verdict for pair in pairs for verdict in self._verdicts(*pair, self.ending)]

    @torch.no_grad()
    def _verdicts(self, crops: Sequence[Image.Image], queries: Sequence[str], ending: str) -> list[Verdict]:
        backbone, ends = self.backbone, []
        with self.weights():  # the tower may have an adapter too
            for view, query in zip(see(backbone, crops), queries, strict=True):
                question = backbone.after_image(self.before, self.question.replace("{query}", query), ending)
                ends.append(Tree(self.prefix, view).root.extend(question).leaf)
            odds = distribution(backbone, hidden_states(backbone, ends), 1.0).double().exp()
        return list(map(Verdict, odds[:, self.yes].sum(1).tolist(), odds[:, self.no].sum(1).tolist()))


def _first_tokens(backbone: Backbone, word: str) -> set[int]:
    spellings = word, word.title(), word.upper()
    return {backbone.encode_text(space + spelling)[0] for space in ("", " ") for spelling in spellings}


@dataclass(frozen=True)
class RemoteVerifier:
    """A failure stops the run, and never becomes a reward. A crop that a content filter stops gets no verdict."""

    endpoint: Endpoint
    question: str = QUESTION

    def __call__(self, crops: Sequence[Image.Image], queries: Sequence[str]) -> list[Verdict]:
        def message(row: int) -> tuple[str, Image.Image]:
            return self.question.replace("{query}", queries[row]), crops[row]

        # Some servers report log-probabilities after the temperature, and would apply a default of their own.
        options = {"max_tokens": 1, "temperature": 1, "logprobs": True, "top_logprobs": 20}
        replies = dict(self.endpoint.ask(range(len(crops)), message, **options))
        refused = {queries[row]: reply.refusal for row, reply in replies.items() if reply.refusal}
        if refused and all(reply.refusal for reply in replies.values()):
            raise InputError(
                f"{self.endpoint.url} refused to judge any crop with {self.endpoint.model}: {replies[0].refusal}\n"
                "A verifier needs a model that takes images and returns logprobs."
            )
        for query, reason in refused.items():
            print(f"No verdict on a crop for {query!r}: {reason}", flush=True)
        return [self._verdict(replies[row]) for row in range(len(crops))]

    def _verdict(self, reply: Reply) -> Verdict:
        if reply.refusal:
            return NO_VERDICT
        if not reply.first_tokens:
            raise InputError(
                f"{self.endpoint.url} gave no log-probability for the first token of {self.endpoint.model}. "
                "Choose a server that returns logprobs, and a model that answers without thinking first."
            )
        odds = [(token.strip().lower(), math.exp(logprob)) for token, logprob in reply.first_tokens]
        yes, no = (sum(share for token, share in odds if token == word) for word in ("yes", "no"))
        if yes + no < LEAST_MASS:
            likeliest, _ = max(reply.first_tokens, key=lambda candidate: candidate[1])
            raise InputError(
                f"{self.endpoint.model} would begin its verdict with {likeliest!r}. Yes and no hold only "
                f"{yes + no:.2g} of its probability, and {LEAST_MASS} is needed. Make verifier_question ask for "
                "yes or no alone, or choose a model that answers without thinking first."
            )
        return Verdict(yes, no)
