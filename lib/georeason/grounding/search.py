"""Which rule chooses among a search's answers: the user's, one that has won on validation data, or greedy decoding."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from georeason.data.examples import POINTING, Example
from georeason.geosolver.look.verifier import is_look
from georeason.geosolver.search.rules import GREEDY, UNVERIFIED, VOTING, Validated, gains_of, rules_with
from georeason.geosolver.tasks.problems import TASKS, as_problems
from georeason.geosolver.verifiers import verifier_name
from georeason.grounding.options import Options
from georeason.grounding.results import Question, Result
from georeason.rewards.process import TraceScore
from georeason.runs.folders import Run, model_run
from georeason.support.errors import InputError


@dataclass(frozen=True)
class Search:
    budget: int = 1
    rules: Mapping[str, tuple[str, int]] = field(default_factory=dict)  # by task, with how many answers it reads
    temperature: float = 1.0
    score: TraceScore = field(default_factory=TraceScore)
    notice: str = ""

    @classmethod
    def of(cls, run: Run | None, options: Options) -> Self:
        budget, (verifier, possible) = options.budget, _rules_for(options)
        stored = Validated.of(run).with_only(verifier)
        if options.rule and options.rule not in (GREEDY, *possible):
            kind = "second look" if options.rule in rules_with(look=True) else "GeoPRM"
            raise InputError(f"--rule {options.rule} reads a {kind}. Give the run of one with --prm.")
        rules = {task: (options.rule, budget) if options.rule else stored.rule(task, budget) for task in TASKS}
        tried = {gain.rule for task in TASKS for gain in stored.tried(task, budget)}
        notice = (
            "A search can do worse than the greedy answer, so these rules are not used until validation data has "
            f"shown that they help: {', '.join(name for name in possible if name not in tried)}. "
            "Run `georeason calibrate` with these options, or name one with --rule."
        )
        untried = budget > 1 and not options.rule and not tried.issuperset(possible)
        return cls(budget, rules, stored.temperature, stored.score, notice if untried else "")

    @property
    def verifies(self) -> bool:
        """Without a search, a verifier gives the confidence."""
        return self.budget == 1 or any(rule not in UNVERIFIED for rule, _ in self.rules.values())


def task_of(question: Question) -> str:
    return "grounding" if question.task in POINTING else question.task


def choose_rules(
    run: Run,
    options: Options,
    origin: Path,
    examples: Sequence[Example],
    answers: Callable[[list[Question], Options], list[Result]],
) -> list[str]:
    """Store each rule's gain on those examples that have an answer. Returns a line about each task."""
    if not (problems := as_problems([e for e in examples if e.entities or e.task not in POINTING], origin)):
        raise InputError(f"{origin} has no val example with an answer, which choosing a rule needs. Add some.")
    fields = {"id", "image", "earlier_images", "query", "task", "verbatim", "rendering"}
    asked = [Question(**problem.model_dump(include=fields)) for problem in problems]
    greedy, stored = answers(asked, options.model_copy(update={"budget": 1, "prm": None})), Validated.of(run)
    verifier, possible = _rules_for(options)
    for rule in possible:
        said = answers(asked, options.model_copy(update={"rule": rule}))
        stored.gains += gains_of(problems, said, greedy, rule, options.budget, verifier)
    stored.store(run)
    stored, lines = Validated.of(run).with_only(verifier), []
    for task in dict.fromkeys(problem.task for problem in problems):
        tried = stored.tried(task, options.budget)
        gains = ", ".join(f"{g.rule} {g.value:+.1f} ({g.ci_low:.1f} to {g.ci_high:.1f})" for g in tried)
        rule, _ = stored.rule(task, options.budget)
        lines.append(f"For {task}, the rule is {rule}. Gains over greedy decoding, in points: {gains}.")
    return lines


def _rules_for(options: Options) -> tuple[str, tuple[str, ...]]:
    """The name of the verifier in these options, and the rules that can be used with it."""
    if not options.prm:
        return "", (VOTING,)
    if not (name := verifier_name(run := model_run(options.prm))):
        raise InputError(f"{run.folder} is not a finished GeoPRM run or second look. Give runs/BACKBONE/prm or look.")
    return name, (VOTING, *rules_with(is_look(run)))
