"""Step-level beam search: grow each beam by a step, several ways, and keep those that the verifier trusts most."""

from georeason.geosolver.search.state import SearchState, Trace, with_cost_of
from georeason.support.batching import batches


def beam(state: SearchState, budget: int, width: int = 4) -> list[list[Trace]]:
    """Each problem's best trace, which carries the whole search's cost. A step tries `budget` continuations."""
    stems = {row: [root] for row, root in enumerate(state.roots)}
    seen: list[list[Trace]] = [[] for _ in state.roots]
    over: list[list[Trace]] = [[] for _ in state.roots]
    depth = 0
    while stems:
        requests = [(row, own[i % len(own)], ("beam", depth, i)) for row, own in stems.items() for i in range(budget)]
        grown = dict(zip(stems, batches(state.grow(requests, one_step=True), budget), strict=True))
        stems, depth = {}, depth + 1
        for row, traces in grown.items():
            seen[row] += traces
            ranked = state.ranked(row, [*over[row], *traces])
            distinct = list({trace.rollout.leaf: trace for trace in ranked}.values())  # equal steps take one place
            over[row] = [trace for trace in distinct if trace.prediction]
            if going := [trace.rollout for trace in distinct[: min(width, budget)] if not trace.prediction]:
                stems[row] = going
    return [[with_cost_of(seen[row], state.ranked(row, ends)[0])] for row, ends in enumerate(over)]
