"""The search stage: every strategy on the test problems, with each trace kept for the report."""

import json
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from georeason.data.examples import Prediction, by_image
from georeason.engine import Sampling, grow
from georeason.geosolver.look.verifier import is_look
from georeason.geosolver.search.adaptive import adaptive
from georeason.geosolver.search.beam import beam
from georeason.geosolver.search.mending import ROUND, Samples, adaptive_look, mend, mended_by_budget
from georeason.geosolver.search.rules import MENDED, RULES, VOTING, Gain, Validated, gains_of, judge_all, rules_with
from georeason.geosolver.search.sampling import greedy, sample
from georeason.geosolver.search.state import SearchState, Trace
from georeason.geosolver.search.stored import budgets
from georeason.geosolver.solver import Solver
from georeason.geosolver.tasks.problems import Problem, of_tasks
from georeason.geosolver.tasks.traces import read_reply
from georeason.geosolver.verifiers import Verifier, attach_verifier, scorer_of, verifier_name
from georeason.pipeline.geosolver.look import load_verifier, run_look
from georeason.pipeline.geosolver.prm import run_prm
from georeason.pipeline.geosolver.problems import Problems
from georeason.pipeline.geosolver.sft import Experiment, open_prm, open_solver
from georeason.rewards.process import TraceScore
from georeason.runs.content import check_same_base
from georeason.runs.folders import Run, run_folder
from georeason.runs.shards import in_shards, shards
from georeason.runs.stages import Stage
from georeason.settings.configs import Config, Machine
from georeason.settings.geosolver import AnswersConfig, LookSearchConfig, RulesConfig, SearchConfig
from georeason.support import distributed
from georeason.support.batching import spread
from georeason.support.errors import InputError
from georeason.support.files import digest, read_json

SHARD = 64  # problems
Strategy = Callable[[SearchState], list[list[Trace]]]


def strategies(config: SearchConfig | LookSearchConfig) -> dict[str, tuple[Strategy, int]]:
    """Each with the most traces that it grows at once for a problem. Only beams run for each budget."""
    largest, beamed = config.search_budget, partial(beam, width=config.search_width)
    if isinstance(config, LookSearchConfig):
        adapting = partial(adaptive_look, budget=largest, least_gain=config.look_least_gain), min(largest, ROUND)
        sizes, more = [largest], {"mended": (partial(mended_by_budget, budget=largest), largest)}
    else:
        adapting = partial(adaptive, budget=largest, settled=config.search_settled), (largest + 1) // 2
        sizes, more = budgets(largest) if config.search_small_beams else [largest], {}
    return {
        "greedy": (greedy, 1),
        "samples": (partial(sample, budget=largest), largest),
        "adaptive": adapting,
        **more,
        **{f"beam{budget}": (partial(beamed, budget=budget), budget) for budget in sizes},
    }


def run_search(experiment: Experiment, generator: Run) -> Run:
    """Guided by this backbone's GeoPRM, or by the run that `search_prm` names."""
    config = SearchConfig.of(experiment.settings)
    return _run(experiment, "search", config, _search_all, generator, prm=search_prm(experiment))


def run_look_search(experiment: Experiment, generator: Run) -> Run:
    """Guided by the second look. Its samples are those of `run_search`."""
    config = LookSearchConfig.of(experiment.settings, search_prm="", search_aggregate="min", search_likelihood=0)
    return _run(experiment, "search_look", config, _search_all, generator, prm=run_look(experiment))


def run_rules(experiment: Experiment, generator: Run, verifiers: Sequence[Run]) -> Run:
    """Each rule's gain on validation problems. They are stored with the generator too, for `georeason ground`."""
    config, named = RulesConfig.of(experiment.settings), {f"verifier{n}": run for n, run in enumerate(verifiers)}
    run = _run(experiment, "search_rules", config, _validate, generator, **named)
    distributed.on_main_process(lambda: Validated.of(run).store(generator))
    return run


def search_prm(experiment: Experiment) -> Run:
    return Run(Path(experiment.settings.search_prm)) if experiment.settings.search_prm else run_prm(experiment)


def trace_score(config: AnswersConfig) -> TraceScore:
    return TraceScore(config.search_aggregate, config.search_likelihood)


def _run(
    experiment: Experiment, name: str, config: Config, work: Callable[..., None], generator: Run, **verifiers: Run
) -> Run:
    check_same_base(generator, experiment.model)
    folder, inputs = run_folder(experiment.settings, name), {"model": digest(experiment.model)}
    work, after = partial(work, experiment.data, generator, list(verifiers.values())), {"generator": generator}
    return Stage(folder, config, work, inputs, experiment.data, after | verifiers).run(experiment.settings)


def run_rescoring(experiment: Experiment, search: Run, generator: Run, judge: Run) -> Run:
    """Another reward model's step confidences for the search's samples."""
    settings, inputs = experiment.settings, {"model": digest(experiment.model)}
    folder = run_folder(settings, f"search_{judge.folder.name.split('-')[0]}")
    work, after = partial(_rescore, experiment.data, search, generator, judge), {"search": search, "prm": judge}
    return Stage(folder, Config(), work, inputs, experiment.data, after).run(settings)


def _opened(
    generator: Run, judges: Sequence[Run], config: AnswersConfig, machine: Machine
) -> tuple[Solver, list[Verifier]]:
    solver, adapter = open_solver(generator, machine)
    foreign = config.search_prm and Path(config.search_prm)
    return solver, [load_verifier(j) if j.folder == foreign else attach_verifier(solver, adapter, j) for j in judges]


def _search_all(
    data: Problems,
    generator: Run,
    judges: Sequence[Run],
    run: Run,
    config: SearchConfig | LookSearchConfig,
    machine: Machine,
) -> None:
    if not (test := of_tasks(data.test, config.search_tasks)):
        raise InputError(f"{data.path} has no test problem of search_tasks={','.join(config.search_tasks)}. Unset it.")
    solver, [prm] = _opened(generator, judges, config, machine)

    def write(strategy: Strategy, at_once: int, problems: Sequence[Problem], path: Path) -> None:
        seconds: list[float] = []

        def search(batch: Sequence[Problem]) -> list[list[dict[str, Any]]]:
            state = SearchState(solver, prm, batch, config.search_temperature, trace_score(config), config.seed)
            started = time.perf_counter()
            found = strategy(state)
            seconds.append(time.perf_counter() - started)
            return [list(map(_stored, traces)) for traces in found]

        found = solver.in_batches(problems, at_once, search)
        path.write_text(json.dumps({"seconds": sum(seconds), "found": found}))

    for name, how in strategies(config).items():
        in_shards(run.folder / name, ".json", test, SHARD, partial(write, *how), f"Search ({name})")


def _validate(
    data: Problems, generator: Run, judges: Sequence[Run], run: Run, config: RulesConfig, machine: Machine
) -> None:
    solver, verifiers = _opened(generator, judges, config, machine)
    images = spread(by_image(of_tasks(data.val, config.search_tasks)), config.search_val_images)
    problems, count = [problem for group in images for problem in group], config.search_budget
    rules = [(VOTING, None), *((rule, n) for n, each in enumerate(judges) for rule in rules_with(is_look(each)))]
    trials = [(rule, number, budget) for rule, number in rules for budget in budgets(count)[1:]]

    def answer(batch: Sequence[Problem]) -> list[list[dict[str, Any]]]:
        """For each problem: the greedy answer, then that of each trial."""
        asked = [problem for problem in batch for _ in range(count)]
        seeds = [(config.seed, p.id, number) if number else None for p in batch for number in range(count)]
        sampling = Sampling(solver.max_new_tokens, config.search_temperature)
        traces = grow(solver.backbone, solver.ask(asked), sampling, seeds)
        said = list(map(solver.prediction, asked, traces))
        replies = [read_reply(problem.task, prediction) for problem, prediction in zip(asked, said, strict=True)]
        scorers = {None: None} | {number: scorer_of(verifier, solver) for number, verifier in enumerate(verifiers)}
        judged = {n: judge_all(scorer, asked, traces, replies, trace_score(config)) for n, scorer in scorers.items()}

        def chosen(rule: str, number: int | None, budget: int) -> list[Prediction]:
            parts = (slice(first, first + budget) for first in range(0, len(asked), count))
            questions = [
                Samples(p, p.task, traces[part], said[part], judged[number][part])
                for p, part in zip(batch, parts, strict=True)
            ]
            if rule == MENDED:
                return [answer.said for answer in mend(scorers[number], questions)]
            return [each.said[RULES[rule](each.task, each.judged)] for each in questions]

        rows = zip(said[::count], *(chosen(*trial) for trial in trials), strict=True)
        return [[prediction.model_dump() for prediction in row] for row in rows]

    def write(part: Sequence[Problem], path: Path) -> None:
        path.write_text(json.dumps(solver.in_batches(part, count, answer)))

    in_shards(folder := run.folder / "answers", ".json", problems, SHARD, write, "Choosing a rule")
    rows = [[Prediction(**said) for said in row] for path in shards(folder, ".json") for row in read_json(path)]
    gains = list[Gain]()
    for column, (rule, number, budget) in enumerate(trials if rows else [], 1):
        verifier = "" if number is None else verifier_name(judges[number])
        gains += gains_of(problems, [row[column] for row in rows], [row[0] for row in rows], rule, budget, verifier)
    validated = Validated(temperature=config.search_temperature, score=trace_score(config), gains=gains)
    distributed.on_main_process(lambda: validated.store(run))


def _rescore(data: Problems, search: Run, generator: Run, judge: Run, run: Run, _: Config, machine: Machine) -> None:
    prm, by_id = open_prm(generator, judge, machine), {problem.id: problem for problem in data.test}

    def write(parts: Sequence[Path], path: Path) -> None:
        found = read_json(parts[0])["found"]
        problems = [by_id[samples[0]["id"]] for samples in found]
        pairs = zip(problems, prm.solver.ask(problems), found, strict=True)
        traces = [(problem, start.extend(c["ids"])) for problem, start, samples in pairs for c in samples]
        steps = iter(prm.steps(*zip(*traces, strict=True)))
        path.write_text(json.dumps({samples[0]["id"]: [next(steps) for _ in samples] for samples in found}))

    in_shards(run.folder / "steps", ".json", shards(search.folder / "samples", ".json"), 1, write, "Scoring")


def _stored(trace: Trace) -> dict[str, Any]:
    """The fields of a `StoredTrace`."""
    assert trace.prediction
    fields = {name: getattr(trace, name) for name in ("steps", "score", "generated", "verified", "distinct")}
    fields |= {"ids": trace.rollout.tokens, "likelihood": fmean(trace.rollout.logprobs)}
    return trace.prediction.model_dump() | fields | {"boxes": list(trace.judged.boxes.items())}
