"""The search stage: every strategy on the test problems, with each trace kept for the report."""

import json
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from georeason.geosolver.prm import attach_prm
from georeason.geosolver.search.adaptive import adaptive
from georeason.geosolver.search.beam import beam
from georeason.geosolver.search.sampling import greedy, sample
from georeason.geosolver.search.state import SearchState, Trace
from georeason.geosolver.search.stored import budgets
from georeason.geosolver.tasks.problems import Problem
from georeason.pipeline.geosolver.prm import run_prm
from georeason.pipeline.geosolver.problems import Problems
from georeason.pipeline.geosolver.sft import Experiment, open_prm, open_solver
from georeason.pipeline.models import load_prm
from georeason.runs.content import check_same_base
from georeason.runs.folders import Run, run_folder
from georeason.runs.shards import in_shards, shards
from georeason.runs.stages import Stage
from georeason.settings.configs import Config, Machine
from georeason.settings.geosolver import SearchConfig
from georeason.support.files import digest, read_json

SHARD = 64  # problems
Strategy = Callable[[SearchState], list[list[Trace]]]


def strategies(config: SearchConfig) -> dict[str, tuple[Strategy, int]]:
    """Each with the most traces that it grows at once for a problem. Only beams run for each budget."""
    largest, width = config.search_budget, config.search_width
    return {
        "greedy": (greedy, 1),
        "samples": (partial(sample, budget=largest), largest),
        "adaptive": (partial(adaptive, budget=largest, settled=config.search_settled), (largest + 1) // 2),
        **{f"beam{budget}": (partial(beam, budget=budget, width=width), budget) for budget in budgets(largest)},
    }


def run_search(experiment: Experiment, generator: Run) -> Run:
    """Guided by this backbone's GeoPRM, or by the run that `search_prm` names."""
    settings = experiment.settings
    judge = Run(Path(settings.search_prm)) if settings.search_prm else run_prm(experiment)
    check_same_base(generator, experiment.model)
    work, after = partial(_search_all, experiment.data, generator, judge), {"generator": generator, "prm": judge}
    folder, inputs = run_folder(settings, "search"), {"model": digest(experiment.model)}
    return Stage(folder, SearchConfig.of(settings), work, inputs, experiment.data, after).run(settings)


def run_rescoring(experiment: Experiment, search: Run, generator: Run, judge: Run) -> Run:
    """Another reward model's step confidences for the search's samples."""
    settings, inputs = experiment.settings, {"model": digest(experiment.model)}
    folder = run_folder(settings, f"search_{judge.folder.name.split('-')[0]}")
    work, after = partial(_rescore, experiment.data, search, generator, judge), {"search": search, "prm": judge}
    return Stage(folder, Config(), work, inputs, experiment.data, after).run(settings)


def _search_all(data: Problems, generator: Run, judge: Run, run: Run, config: SearchConfig, machine: Machine) -> None:
    solver, adapter = open_solver(generator, machine)
    prm = load_prm(judge) if config.search_prm else attach_prm(solver, adapter, judge)

    def write(strategy: Strategy, at_once: int, problems: Sequence[Problem], path: Path) -> None:
        seconds: list[float] = []

        def search(batch: Sequence[Problem]) -> list[list[dict[str, Any]]]:
            state = SearchState(solver, prm, batch, config.search_temperature, config.search_aggregate, config.seed)
            started = time.perf_counter()
            found = strategy(state)
            seconds.append(time.perf_counter() - started)
            return [list(map(_stored, traces)) for traces in found]

        found = solver.in_batches(problems, at_once, search)
        path.write_text(json.dumps({"seconds": sum(seconds), "found": found}))

    for name, how in strategies(config).items():
        in_shards(run.folder / name, ".json", data.test, SHARD, partial(write, *how), f"Search ({name})")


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
    return trace.prediction.model_dump() | fields
