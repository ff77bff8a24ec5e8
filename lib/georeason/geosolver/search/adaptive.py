"""Beyond the paper: stop at once where the verifier is satisfied, and elsewhere regrow from just before its doubt."""

from georeason.engine import Rollout
from georeason.geosolver.search.sampling import greedy
from georeason.geosolver.search.state import SearchState, Trace
from georeason.rewards.process import largest_drop

FROM_SCRATCH = 4  # one trace in this many starts afresh, since the error may lie before the drop


def adaptive(state: SearchState, budget: int, settled: float = 0.9) -> list[list[Trace]]:
    """Each problem's traces in order, of which the best is its answer. A smaller budget's are the first of these.

    It starts with the greedy trace. Each round doubles the traces of the problems whose best scores under `settled`.
    """
    found, spent = greedy(state), 1
    while spent < budget:
        best = {row: max(traces, key=lambda trace: trace.score) for row, traces in enumerate(found)}
        numbers = range(spent, spent := min(2 * spent, budget))
        requests = [
            (row, _before_doubt(state, trace) if number % FROM_SCRATCH else state.roots[row], ("adaptive", number))
            for row, trace in best.items()
            if trace.score < settled
            for number in numbers
        ]
        if not requests:
            break
        state.grow_into(found, requests)
    return found


def _before_doubt(state: SearchState, trace: Trace) -> Rollout:
    return state.before_step(trace.rollout, largest_drop(trace.steps))
