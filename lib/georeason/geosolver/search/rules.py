"""The rules that choose among finished traces, and which of them has beaten greedy decoding on validation data.

The first of a question's traces is the greedy one.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, Self

from pydantic import BaseModel

from georeason.data.examples import Prediction
from georeason.engine import Rollout
from georeason.geosolver.search.evidence import Judged, by_evidence
from georeason.geosolver.search.sampling import best_of_n, self_consistency
from georeason.geosolver.tasks.metrics import task_rates
from georeason.geosolver.tasks.problems import TASKS, Problem, Reply
from georeason.geosolver.verifiers import Scorer
from georeason.rewards.process import TraceScore
from georeason.runs.folders import Run
from georeason.settings.geosolver import RULES_FILE, SearchConfig
from georeason.settings.loading import validated
from georeason.support.files import read_versioned, write_json

FORMAT = 1
GREEDY, VOTING, SECOND_LOOK, MENDED = "greedy", "self_consistency", "second_look", "second_look_mended"
RULES: dict[str, Callable[[str, Sequence[Judged]], int]] = {
    GREEDY: lambda task, traces: 0,
    VOTING: lambda task, traces: self_consistency(task, [t.reply for t in traces]),
    "best_of_n": lambda task, traces: best_of_n([t.score for t in traces]),
    "weighted_vote": lambda task, traces: self_consistency(task, [t.reply for t in traces], [t.score for t in traces]),
    # The second of these goes on to `mend` that trace's answer.
    **dict.fromkeys((SECOND_LOOK, MENDED), lambda task, traces: best_of_n(by_evidence(task, traces))),
}
UNVERIFIED = (GREEDY, VOTING)
LEAST_SCENES = 10


def rules_with(look: bool) -> tuple[str, ...]:
    """Those that read a second look, or else those that read a GeoPRM."""
    return (SECOND_LOOK, MENDED) if look else ("best_of_n", "weighted_vote")


def judge_all(
    scorer: Scorer | None,
    asked: Sequence[Any],
    traces: Sequence[Rollout],
    replies: Sequence[Reply | None],
    score: TraceScore,
) -> list[Judged]:
    """Finished traces, as the rules read them."""
    if not scorer:
        return [Judged(reply, 0.0, {}) for reply in replies]
    scores = map(score, scorer.steps(asked, traces), (fmean(trace.logprobs) for trace in traces))
    found = zip(replies, scores, traces, strict=True)
    return [Judged(reply, value if reply else 0.0, scorer.boxes(trace)) for reply, value, trace in found]


class Gain(BaseModel):
    """A rule's paired gain over greedy decoding on one task's validation problems, in points."""

    task: str
    budget: int
    rule: str
    verifier: str = ""
    value: float
    ci_low: float
    ci_high: float
    n: int


class Validated(BaseModel):
    temperature: float = SearchConfig().search_temperature
    score: TraceScore = TraceScore()
    gains: list[Gain] = []

    @classmethod
    def of(cls, run: Run | None) -> Self:
        if not (run and (path := run.folder / RULES_FILE).exists()):
            return cls()
        return validated(cls, read_versioned(path, FORMAT), f"{path} is damaged. Delete it.", "docs/imagery.md")

    def with_only(self, verifier: str) -> Self:
        """Without the rules that need another verifier."""
        return self.model_copy(update={"gains": [gain for gain in self.gains if gain.verifier in ("", verifier)]})

    def tried(self, task: str, budget: int) -> list[Gain]:
        """Each rule's gain at its largest budget within this one."""
        usable = (gain for gain in self.gains if gain.task == task and gain.budget <= budget)
        return list({gain.rule: gain for gain in sorted(usable, key=lambda gain: gain.budget)}.values())

    def rule(self, task: str, budget: int) -> tuple[str, int]:
        """Of the rules whose interval lies above zero, the best, with its budget. Greedy decoding if there is none."""
        best = max((gain for gain in self.tried(task, budget) if gain.ci_low > 0), key=lambda g: g.value, default=None)
        return (best.rule, best.budget) if best else (GREEDY, 1)

    def store(self, run: Run) -> None:
        """Beside the run's earlier gains, if those were measured alike."""
        old = Validated.of(run)
        alike = (old.temperature, old.score) == (self.temperature, self.score)
        gains = {(g.task, g.budget, g.rule, g.verifier): g for g in [*old.gains * alike, *self.gains]}
        merged = self.model_copy(update={"gains": list(gains.values())})
        write_json(run.folder / RULES_FILE, {"format": FORMAT} | merged.model_dump())


def gains_of(
    problems: Sequence[Problem],
    said: Sequence[Prediction],
    greedy: Sequence[Prediction],
    rule: str,
    budget: int,
    verifier: str,
) -> list[Gain]:
    """For each task. An interval from a few scenes cannot be trusted, so it is widened to hold zero."""
    ours, theirs, gains = task_rates(problems, said), task_rates(problems, greedy), []
    for task in (task for task in TASKS if task in ours):
        gain, scenes = (ours[task] - theirs[task]).estimate, {p.scene for p in problems if p.task == task}
        gain = gain if len(scenes) >= LEAST_SCENES else replace(gain, ci_low=min(0.0, gain.ci_low))
        used = "" if rule in UNVERIFIED else verifier
        gains.append(Gain(task=task, budget=budget, rule=rule, verifier=used, **vars(gain)))
    return gains
