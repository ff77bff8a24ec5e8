"""GeoSolver's rewards from a process reward model's confidence in each step.

Where the paper is silent, after URSA: the drop is between neighbouring steps, and relative.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from georeason.settings.geosolver import DROP_PENALTY, DROP_THRESHOLD, Aggregate

# From a trace's step confidences to its score in a search.
AGGREGATES: dict[str, Callable[[Sequence[float]], float]] = {
    "min": min,
    "last": lambda steps: steps[-1],
    "mean": fmean,
    "product": math.prod,
}


@dataclass(frozen=True)
class TraceScore:
    """What a search ranks by: the steps' aggregate, times the tokens' mean probability to the power `likelihood`.

    The policy knows things that a small verifier does not, and a power above 0 keeps them.
    """

    aggregate: Aggregate = "min"
    likelihood: float = 0.0

    def __call__(self, steps: Sequence[float], mean_logprob: float) -> float:
        return AGGREGATES[self.aggregate](steps) * math.exp(self.likelihood * mean_logprob)


def box_confidence(overlap: float) -> float:
    """From a box's IoU to a confidence. It is one half at 0.5, where a box begins to count as right."""
    return max(0.0, min(1.0, 2 * overlap - 0.5))


def relative_drops(steps: Sequence[float]) -> list[float]:
    """At each step, the share of the step before's confidence that is lost. The first step loses none."""
    return [0.0, *((before - after) / before if before else 0.0 for before, after in pairwise(steps))]


def largest_drop(steps: Sequence[float]) -> int:
    """The step that loses the most confidence, from a start of 1."""
    drops = [before - after for before, after in pairwise([1.0, *steps])]
    return drops.index(max(drops))


def process_aware(
    outcome: float, steps: Sequence[float], threshold: float = DROP_THRESHOLD, penalty: float = DROP_PENALTY
) -> float:
    """The outcome, times gamma if confidence ever drops by more than rho."""
    return outcome * penalty if max(relative_drops(steps)) > threshold else outcome


def average_process_score(outcome: float, steps: Sequence[float]) -> float:
    """The ablation that adds the mean confidence, and that a short trace can exploit."""
    return outcome + fmean(steps)
