"""What all strategies share: a batch of problems, a generator, a verifier, and an account of the tokens."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from georeason.data.examples import Prediction
from georeason.engine import KVCache, Node, Rollout, Sampling, regrow
from georeason.geosolver.look.verifier import LookScorer, Qualities
from georeason.geosolver.search.evidence import Judged, by_evidence
from georeason.geosolver.solver import Solver
from georeason.geosolver.tasks.problems import Problem
from georeason.geosolver.tasks.traces import read_reply
from georeason.geosolver.verifiers import Verifier, scorer_of
from georeason.rewards.process import TraceScore

Request = tuple[int, Rollout, Hashable]  # a problem's row, a stem, and a seed's name or None for greedy


@dataclass(frozen=True)
class Trace:
    rollout: Rollout
    prediction: Prediction | None  # once it is over
    steps: list[float]  # the verifier's confidences
    judged: Judged
    # What it added to the search. `distinct` leaves out tokens that an earlier trace held already.
    generated: int
    verified: int
    distinct: int

    @property
    def score(self) -> float:
        return self.judged.score


def with_cost_of(traces: Sequence[Trace], best: Trace) -> Trace:
    cost: dict[str, Any] = {n: sum(getattr(t, n) for t in traces) for n in ("generated", "verified", "distinct")}
    return replace(best, **cost)


class SearchState:
    """Each model keeps its keys and values between calls, so a token passes through it once."""

    def __init__(
        self,
        generator: Solver,
        verifier: Verifier,
        problems: Sequence[Problem],
        temperature: float = 0.8,
        score: TraceScore | None = None,
        seed: Hashable = 0,
    ) -> None:
        self.generator, self.problems, self.temperature, self.seed = generator, problems, temperature, seed
        self.score = score or TraceScore()
        self.cache, self.scorer = KVCache(), scorer_of(verifier, generator, KVCache())
        self.roots = [Rollout.empty(start) for start in generator.ask_apart(problems)]
        self.boxes: list[Qualities] = [{} for _ in problems]  # all that a second look has checked
        self._seen: set[Node] = set()
        self._predictions: dict[Node, Prediction] = {}

    def grow(
        self, requests: Sequence[Request], one_step: bool = False, sampling: Sampling | None = None
    ) -> list[Trace]:
        """Continue and verify stems, by the search's own sampling unless another is given."""
        rows, stems, names = zip(*requests, strict=True)
        problems = [self.problems[row] for row in rows]
        seeds = [None if name is None else (self.seed, p.id, name) for p, name in zip(problems, names, strict=True)]
        rollouts = regrow(
            self.generator.backbone, stems, sampling or self._sampling(stems, one_step), seeds, self.cache
        )
        confidences = self.scorer.steps(problems, rollouts)
        return list(map(self._trace, rows, rollouts, confidences))

    def grow_into(
        self, found: Sequence[list[Trace]], requests: Sequence[Request], sampling: Sampling | None = None
    ) -> None:
        """Add each request's trace to its problem's list."""
        for (row, *_), trace in zip(requests, self.grow(requests, sampling=sampling) if requests else [], strict=True):
            found[row].append(trace)

    def ranked(self, row: int, traces: Sequence[Trace]) -> list[Trace]:
        """The best first. Steps below one that GeoPRM doubts may tie on their score; the latest tells them apart."""
        ranks = [(trace.score, trace.steps[-1]) for trace in traces]
        if isinstance(self.scorer, LookScorer):
            ranks = by_evidence(self.problems[row].task, [trace.judged for trace in traces], self.boxes[row])
        return [trace for _, trace in sorted(zip(ranks, traces, strict=True), key=lambda pair: pair[0], reverse=True)]

    def before_step(self, rollout: Rollout, step: int) -> Rollout:
        """A stem to grow that step again from."""
        starts = [0, *(end + 1 for end in self.generator.step_ends(rollout.tokens))]
        return rollout.before(starts[step])

    def is_over(self, rollout: Rollout) -> bool:
        return rollout.finished or len(rollout.nodes) >= self.generator.max_new_tokens

    def _sampling(self, stems: Sequence[Rollout], one_step: bool) -> Sampling:
        """A step ends with its line. The beam search benchmark overrides this, for steps as long as its peer's."""
        pauses = self.generator.line_ends if one_step else frozenset()
        return Sampling(self.generator.max_new_tokens, self.temperature, pauses)

    def _trace(self, row: int, rollout: Rollout, steps: list[float]) -> Trace:
        """One that ends without an answer of its task's kind scores 0."""
        problem = self.problems[row]
        if self.is_over(rollout) and rollout.leaf not in self._predictions:
            self._predictions[rollout.leaf] = self.generator.prediction(problem, rollout)
        prediction = self._predictions.get(rollout.leaf)
        reply = read_reply(problem.task, prediction) if prediction else None
        score = 0.0 if prediction and not reply else self.score(steps, fmean(rollout.logprobs))
        judged = Judged(reply, score, self.scorer.boxes(rollout), over=bool(prediction))
        self.boxes[row] |= judged.boxes
        new = set(rollout.nodes[rollout.inherited :]) - self._seen
        self._seen |= new
        return Trace(rollout, prediction, steps, judged, rollout.sampled, self.scorer.new_tokens(rollout), len(new))
