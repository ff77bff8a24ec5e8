"""The process-data stage: Monte Carlo trees and injected errors, as Arrow shards that are read from disk."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa
from datasets import Dataset, concatenate_datasets

from georeason.data.examples import by_image
from georeason.geosolver.method import entropy_tree
from georeason.geosolver.process_data import Sample, from_trees, injected
from georeason.geosolver.solver import Solver
from georeason.geosolver.tasks.problems import Problem
from georeason.pipeline.geosolver.problems import Problems
from georeason.pipeline.geosolver.sft import Experiment, open_solver, run_solver_sft
from georeason.runs.folders import Run, run_folder
from georeason.runs.shards import in_shards, shards
from georeason.runs.stages import Stage
from georeason.settings.configs import Machine
from georeason.settings.geosolver import ProcessConfig
from georeason.support.batching import spread

SOURCES = ("trees", "injection")
SHARD = 128  # images
_SCHEMA = pa.schema(
    {
        "ids": pa.list_(pa.string()),
        "tokens": pa.list_(pa.list_(pa.int32())),
        "errors": pa.list_(pa.int32()),
        "count": pa.int32(),
    }
)


def run_process_data(experiment: Experiment) -> Run:
    """From the SFT policy of seed 0, on training problems."""
    settings, sft = experiment.settings, run_solver_sft(experiment, seed=0)
    folder, work = run_folder(settings, "process"), partial(_make_samples, experiment.data, sft)
    return Stage(folder, ProcessConfig.of(settings), work, data=experiment.data, after={"sft": sft}).run(settings)


def process_data(run: Run, source: str) -> Dataset:
    """A row for each image that gave samples. It is mapped from disk, not loaded."""
    return concatenate_datasets([Dataset.from_file(str(path)) for path in shards(run.folder / source, ".arrow")])


def _make_samples(data: Problems, sft: Run, run: Run, config: ProcessConfig, machine: Machine) -> None:
    solver, _ = open_solver(sft, machine)
    groups = by_image(data.train)
    makers = {
        "trees": (spread(groups, config.process_trees), partial(_grown, solver, config)),
        "injection": (groups, partial(_injected, solver, config.process_injections, data.classes)),
    }
    for source, (chosen, make) in makers.items():
        in_shards(run.folder / source, ".arrow", chosen, SHARD, partial(_write, make), f"Process data ({source})")


def _injected(solver: Solver, count: int, classes: Sequence[str], problems: Sequence[Problem]) -> list[list[Sample]]:
    def inject(batch: Sequence[Problem]) -> list[list[Sample]]:
        return [injected(solver, *asked, classes, count) for asked in zip(batch, solver.ask(batch), strict=True)]

    return solver.in_batches(problems, 1, inject)


def _grown(solver: Solver, config: ProcessConfig, problems: Sequence[Problem]) -> list[list[Sample]]:
    tree = entropy_tree(config)
    grow = partial(from_trees, solver, tree=tree, temperature=config.grpo_temperature, min_std=config.process_min_std)
    return solver.in_batches(problems, tree.leaves, grow)


def _write(
    make: Callable[[Sequence[Problem]], list[list[Sample]]], groups: Sequence[list[Problem]], path: Path
) -> None:
    made, rows = iter(make([problem for group in groups for problem in group])), []
    for group in groups:
        if samples := [(problem.id, sample.tokens, sample.error) for problem in group for sample in next(made)]:
            rows.append(dict(zip(_SCHEMA.names, (*zip(*samples, strict=True), len(samples)), strict=True)))
    with pa.ipc.new_stream(str(path), _SCHEMA) as stream:
        stream.write_table(pa.Table.from_pylist(rows, _SCHEMA))
