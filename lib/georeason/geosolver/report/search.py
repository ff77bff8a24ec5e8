"""Search strategies and verifiers compared, from a search run's stored traces."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain

import numpy as np
import pandas as pd

from georeason.evaluation.bootstrap import Estimate, Rates
from georeason.evaluation.tables import estimate_table
from georeason.geosolver.search.rules import MENDED, RULES, SECOND_LOOK, Validated
from georeason.geosolver.search.sampling import best_of_n
from georeason.geosolver.search.stored import StoredTrace, budgets, rescored, stored_traces
from georeason.geosolver.tasks.metrics import MEANS, mean_rates, task_rates, task_scores
from georeason.geosolver.tasks.outcomes import outcome
from georeason.geosolver.tasks.problems import Problem, of_tasks
from georeason.geosolver.tasks.traces import read_reply
from georeason.rewards.process import TraceScore
from georeason.runs.folders import Run
from georeason.support.files import read_json

STRATEGIES = ("greedy", "self_consistency", "best_of_n", "weighted_vote", "beam", "adaptive", "pass_at_n")
LOOK_BEAM, LOOK_ADAPTIVE, VALIDATED = "second_look_beam", "second_look_adaptive", "validated"
WITH_LOOK = (SECOND_LOOK, LOOK_BEAM, MENDED, LOOK_ADAPTIVE)
UNVERIFIED = ("greedy", "self_consistency", "pass_at_n")
Choose = Callable[[Problem, Sequence[StoredTrace]], int]


@dataclass(frozen=True)
class Result:
    """By task. Costs are means for a problem, and leave out its prompt."""

    metric: dict[str, Rates]
    generated: dict[str, Rates]
    verified: dict[str, Rates]
    distinct: dict[str, Rates]

    def tokens(self, task: str) -> Rates:
        return Rates(self.generated[task].values + self.verified[task].values, self.metric[task].n)


class Searched:
    """The runs of `run_search`, `run_look_search` and `run_rules`. The second may also stand alone, as `main`."""

    def __init__(self, main: Run, test: Sequence[Problem], look: Run | None = None, rules: Run | None = None) -> None:
        run, look = (None, main) if "look_least_gain" in main.inputs else (main, look)
        self.run: Run | None = run
        self.look: Run | None = look
        self.test, self.validated = of_tasks(test, main.inputs.get("search_tasks", ())), Validated.of(rules)
        self.budget = main.inputs["search_budget"]
        self.score = TraceScore(main.inputs["search_aggregate"], main.inputs.get("search_likelihood", 0))
        self.names = [name for name in STRATEGIES if run or name in UNVERIFIED]
        looked = [name for name in WITH_LOOK if look and (look.folder / _source(name, self.budget)).is_dir()]
        # A run that is kept from version 0.6 has no mended answers for that rule to choose.
        self.validated.gains = [gain for gain in self.validated.gains if gain.rule != MENDED or MENDED in looked]
        self.names[-1:-1] = [*looked, *([VALIDATED] if rules else ())]
        self.stored = cache(lambda source, looked=False: stored_traces(look if looked and look else main, source))
        self.result = cache(self._result)

    def _result(self, strategy: str, budget: int) -> Result:
        """`pass_at_n` picks by the labels: it is the ceiling of any choice among the samples."""
        if strategy == VALIDATED:
            return self._scored([self._by_rule(p, *self.validated.rule(p.task, budget)) for p in self.test])
        if strategy in (SECOND_LOOK, MENDED):
            return self._scored([self._by_rule(problem, strategy, budget) for problem in self.test])
        choose = _oracle if strategy == "pass_at_n" else partial(_ruled, strategy if strategy in RULES else "best_of_n")
        return self.chosen(_source(strategy, budget), budget, choose, strategy not in UNVERIFIED, strategy in WITH_LOOK)

    def budgets(self, strategy: str) -> list[int]:
        """Those at which it can be scored."""
        small_beams = self.run and self.run.inputs.get("search_small_beams", True)
        once = strategy in (LOOK_BEAM, LOOK_ADAPTIVE) or (strategy == "beam" and not small_beams)
        return [self.budget] if once else budgets(self.budget)

    def chosen(self, source: str, budget: int, choose: Choose, verified: bool = True, looked: bool = False) -> Result:
        used = [(problem, self.stored(source, looked)[0][problem.id][:budget]) for problem in self.test]
        return self._scored([(traces[choose(problem, traces)], _spent(traces, verified)) for problem, traces in used])

    def _by_rule(self, problem: Problem, rule: str, budget: int) -> tuple[StoredTrace, np.ndarray]:
        """As `georeason ground` chooses: among the greedy trace and one sample fewer."""
        if rule == MENDED:
            answer = self.stored("mended", True)[0][problem.id][budgets(self.budget).index(budget)]
            return answer, _spent([answer], verified=True)
        sources = (self.stored(source, rule == SECOND_LOOK)[0][problem.id] for source in ("greedy", "samples"))
        traces = [*chain(*sources)][:budget]
        return traces[_ruled(rule, problem, traces)], _spent(traces, rule not in UNVERIFIED)

    def _scored(self, answers: Sequence[tuple[StoredTrace, np.ndarray]]) -> Result:
        traces, spent = zip(*answers, strict=True)
        return Result(task_rates(self.test, traces), *(mean_rates(self.test, each) for each in np.transpose(spent)))

    def best_by(self, scores_of: Callable[[Problem, Sequence[StoredTrace]], Iterable[float]]) -> Result:
        """Best-of-N by other scores. As with GeoPRM, a sample without an answer comes last."""

        def choose(problem: Problem, traces: Sequence[StoredTrace]) -> int:
            answered = (read_reply(problem.task, trace) is not None for trace in traces)
            ranks = list(zip(answered, scores_of(problem, traces), strict=True))
            return ranks.index(max(ranks))

        return self.chosen("samples", self.budget, choose)

    def seconds(self, strategy: str) -> float:
        """For a problem. Every strategy's traces were verified, whether or not it reads the scores."""
        return self.stored(_source(strategy, self.budget), strategy in WITH_LOOK)[1] / len(self.test)

    def equal_cost(self, task: str) -> int:
        """The least N at which best-of-N costs as many tokens as adaptive search, or more."""
        adaptive, each = (self.result(name, self.budget).tokens(task).values[0] for name in ("adaptive", "best_of_n"))
        count = min(self.budget, math.ceil(adaptive / each * self.budget))
        while count < self.budget and self.result("best_of_n", count).tokens(task).values[0] < adaptive:
            count += 1
        return count


def strategies(searched: Searched) -> pd.DataFrame:
    """At the largest budget. `tokens` are the generator's and the verifier's together."""
    results = {name: searched.result(name, searched.budget) for name in searched.names}
    scores = task_scores({name: result.metric for name, result in results.items()})
    for name, result in results.items():
        for task in result.metric:
            scores[name, task]["tokens"] = result.tokens(task).estimate
        parts = {"generated": result.generated, "verifier": result.verified, "distinct_generated": result.distinct}
        scores[name, "all"] |= {f"{part}_tokens": rates["all"].estimate for part, rates in parts.items()}
        if name != VALIDATED:  # which is made of the others
            scores[name, "all"]["milliseconds"] = Estimate.plain(1000 * searched.seconds(name), len(searched.test))
    return estimate_table(scores)


def gains(searched: Searched) -> pd.DataFrame:
    """Paired differences of the means over tasks."""
    top, scores = searched.budget, {}
    for task in (task for task in MEANS if task in searched.result("greedy", top).metric):
        pairs = [(ours, theirs, top) for ours in searched.names[2:-1] for theirs in searched.names[:2]]
        pairs += [("adaptive", "best_of_n", n) for n in (top, searched.equal_cost(task))] if searched.run else []
        pairs += [(LOOK_ADAPTIVE, theirs, top) for theirs in WITH_LOOK[:-1] if theirs in searched.names]
        for ours, theirs, budget in pairs:
            a, b = searched.result(ours, top), searched.result(theirs, budget)
            share = Rates(100 * a.tokens(task).values / b.tokens(task).values, a.metric[task].n)
            name = f"{ours}_minus_{theirs.replace('_of_n', f'_of_{budget}')}"
            scores[name, task] = {"mean": (a.metric[task] - b.metric[task]).estimate, "share_of_tokens": share.estimate}
    return estimate_table(scores)


def by_budget(searched: Searched) -> pd.DataFrame:
    results = {"greedy@1": searched.result("greedy", searched.budget)}
    results |= {f"{name}@{n}": searched.result(name, n) for name in searched.names[1:] for n in searched.budgets(name)}
    scores = {
        (name, task): {"mean": result.metric[task].estimate, "tokens": result.tokens(task).estimate}
        for name, result in results.items()
        for task in MEANS
        if task in result.metric
    }
    return estimate_table(scores)


def rules(run: Run) -> pd.DataFrame:
    """From `run_rules`: each rule's gain over greedy decoding, and whether it is the one chosen for the task."""
    validated, budget = Validated.of(run), run.inputs["search_budget"]
    scores = {
        (gain.rule, gain.task): {
            "gain": Estimate(gain.value, gain.ci_low, gain.ci_high, gain.n),
            "chosen": Estimate.plain(gain.rule == validated.rule(gain.task, budget)[0], gain.n),
        }
        for gain in validated.gains
        if gain.budget == budget
    }
    return estimate_table(scores)


def verifiers(searched: Searched, outcome_only: Run | None, hard_labels: Run | None = None) -> pd.DataFrame:
    """Each picks among the same samples. The outcome-only model is read at the last step, the paper's at the lowest."""
    results = {"geoprm": searched.result("best_of_n", searched.budget)}
    if searched.score.likelihood:
        alone = replace(searched.score, likelihood=0)
        results["geoprm_alone"] = searched.best_by(lambda _, traces: (alone(trace.steps, 0) for trace in traces))
    if hard_labels:
        results["hard_labels"] = _rescored(searched, hard_labels, TraceScore())
    if searched.look:
        results[SECOND_LOOK] = searched.result(SECOND_LOOK, searched.budget)
    if outcome_only:
        results["outcome_only"] = _rescored(searched, outcome_only, replace(searched.score, aggregate="last"))
    results["likelihood"] = searched.best_by(lambda _, traces: (trace.likelihood for trace in traces))
    results["voting"] = searched.result("self_consistency", searched.budget)
    return estimate_table(task_scores({name: result.metric for name, result in results.items()}))


def process_data(searched: Searched, main: Run, others: Mapping[str, tuple[Run, Run]]) -> pd.DataFrame:
    """Best-of-N with reward models trained on parts of the data. `others` has each one's run and its rescoring."""
    results = {"both": (main, searched.result("best_of_n", searched.budget))}
    results |= {name: (prm, _rescored(searched, steps, searched.score)) for name, (prm, steps) in others.items()}
    scores = task_scores({name: result.metric for name, (_, result) in results.items()})
    for name, (prm, _) in results.items():
        size = read_json(prm.folder / "data.json")
        scores[name, "all"]["training_samples"] = Estimate.plain(size["samples"], size["images"])
    return estimate_table(scores)


def _source(strategy: str, budget: int) -> str:
    """The stored traces that a strategy chooses among."""
    kind = strategy.removeprefix(f"{SECOND_LOOK}_")
    return kind if kind in ("greedy", "adaptive", "mended") else f"beam{budget}" if kind == "beam" else "samples"


def _rescored(searched: Searched, run: Run, score: TraceScore) -> Result:
    steps = rescored(run)
    return searched.best_by(lambda problem, traces: map(score, steps[problem.id], (t.likelihood for t in traces)))


def _spent(traces: Sequence[StoredTrace], verified: bool) -> np.ndarray:
    return np.sum([(trace.generated, trace.verified * verified, trace.distinct) for trace in traces], axis=0)


def _ruled(rule: str, problem: Problem, traces: Sequence[StoredTrace]) -> int:
    return RULES[rule](problem.task, [trace.judged(problem.task) for trace in traces])


def _oracle(problem: Problem, traces: Sequence[StoredTrace]) -> int:
    replies, truths = [read_reply(problem.task, trace) for trace in traces], problem.truths
    values = {reply: outcome(problem.task, reply, truths) for reply in set(replies)}
    return best_of_n([values[reply] for reply in replies])
