"""Greedy decoding, voting and best-of-N. A smaller budget uses the first of a larger one's samples."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from georeason.evaluation.metrics import THRESHOLD
from georeason.geosolver.tasks.outcomes import outcome
from georeason.geosolver.tasks.problems import Reply
from georeason.support.batching import batches

if TYPE_CHECKING:
    from georeason.geosolver.search.state import SearchState, Trace


def greedy(state: "SearchState") -> list[list["Trace"]]:
    return [[trace] for trace in state.grow([(row, root, None) for row, root in enumerate(state.roots)])]


def sample(state: "SearchState", budget: int) -> list[list["Trace"]]:
    traces = state.grow([(row, root, number) for row, root in enumerate(state.roots) for number in range(budget)])
    return list(map(list, batches(traces, budget)))


def best_of_n(scores: Sequence[Any]) -> int:
    return max(range(len(scores)), key=scores.__getitem__)


def votes(task: str, replies: Sequence[Reply | None], weights: Sequence[float] | None = None) -> list[float]:
    """How far all agree with each reply. Boxes vote for those they overlap by half; captions, by BLEU."""
    cast, floor = defaultdict[Reply, float](float), THRESHOLD * (task == "grounding")
    for reply, weight in zip(replies, weights or [1.0] * len(replies), strict=True):
        if reply is not None:
            cast[reply] += weight
    support = {
        reply: sum(count * value for other, count in cast.items() if (value := outcome(task, reply, [other])) >= floor)
        for reply in cast
    }
    return [-1.0 if reply is None else support[reply] for reply in replies]


def self_consistency(task: str, replies: Sequence[Reply | None], weights: Sequence[float] | None = None) -> int:
    """The reply that the others agree with most.

    With GeoPRM's scores as `weights` it is the weighted vote: unlike best-of-N, it counts how often a reply comes.
    """
    return best_of_n(votes(task, replies, weights))
