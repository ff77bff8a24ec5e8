"""Step-level beam search: grow each beam by a step, several ways, and keep those that the verifier trusts most."""

from dataclasses import replace
from typing import Any

from georeason.geosolver.search.state import SearchState, Trace

FIRST_TRIES = 4  # of a step in an adaptive beam


def beam(state: SearchState, budget: int, width: int = 4, settled: float | None = None) -> list[list[Trace]]:
    """Each problem's best trace, which carries the whole search's cost. A step tries `budget` continuations.

    With `settled` it is adaptive: a step tries a few, the greedy one first, and doubles them while the best is doubted.
    """
    stems = {row: [root] for row, root in enumerate(state.roots)}
    seen: list[list[Trace]] = [[] for _ in state.roots]
    over: list[list[Trace]] = [[] for _ in state.roots]
    depth = 0
    while stems:
        grown, doubted, tried = {row: list[Trace]() for row in stems}, list(stems), 0
        ranked: dict[int, list[Trace]] = {}
        while doubted and tried < budget:
            tries = range(tried, tried := budget if settled is None else min(budget, max(FIRST_TRIES, 2 * tried)))
            greedy = () if settled is None else (0,)
            requests = [
                (row, stems[row][i % len(stems[row])], None if i in greedy else ("beam", depth, i))
                for row in doubted
                for i in tries
            ]
            for (row, *_), trace in zip(requests, state.grow(requests, one_step=True), strict=True):
                grown[row].append(trace)
            ranked |= {row: state.ranked(row, [*over[row], *grown[row]]) for row in doubted}
            doubted = [row for row in doubted if settled and state.doubts(row, ranked[row][0], settled)]
        stems, depth = {}, depth + 1
        for row, traces in ranked.items():
            seen[row] += grown[row]
            distinct = list({trace.rollout.leaf: trace for trace in traces}.values())  # equal steps take one place
            over[row] = [trace for trace in distinct if trace.prediction]
            if going := [trace.rollout for trace in distinct[: min(width, budget)] if not trace.prediction]:
                stems[row] = going
    return [[replace(state.ranked(row, ends)[0], **_cost(seen[row]))] for row, ends in enumerate(over)]


def _cost(traces: list[Trace]) -> dict[str, Any]:
    return {name: sum(getattr(trace, name) for trace in traces) for name in ("generated", "verified", "distinct")}
