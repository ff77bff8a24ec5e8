"""GeoPRM's stage and those of the models that it is compared with: training, and verdicts on held-out traces."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from datasets import Dataset, concatenate_datasets
from safetensors.torch import save_file

from georeason.data.examples import with_other_images
from georeason.engine import Sampling, grow
from georeason.geosolver.prm import HEAD, GeoPRM
from georeason.geosolver.prm_trainer import PRMTrainer
from georeason.geosolver.process_data import injected
from georeason.geosolver.solver import outcomes
from georeason.geosolver.tasks.injection import KINDS
from georeason.geosolver.tasks.outcomes import is_correct
from georeason.geosolver.tasks.problems import Problem
from georeason.pipeline.geosolver.problems import Problems
from georeason.pipeline.geosolver.process import SOURCES, process_data, run_process_data
from georeason.pipeline.geosolver.sft import Experiment, open_prm, open_solver, run_solver_sft
from georeason.pipeline.models import continuing
from georeason.pipeline.training import fit, schedule_for
from georeason.runs.folders import Run, run_folder
from georeason.runs.stages import Stage
from georeason.settings.combined import Settings
from georeason.settings.configs import Machine
from georeason.settings.geosolver import PrmConfig
from georeason.support import distributed
from georeason.support.batching import batches
from georeason.support.errors import InputError
from georeason.support.files import write_json
from georeason.support.progress import track

GEOPRM, SHUFFLED, OUTCOME_ONLY = "geoprm", "shuffled_images", "outcome_only"
HARD_LABELS = "hard_labels"  # the paper's GeoPRM, whatever `prm_soft` and `prm_ranking` are
# The process-data ablation. An `_equal` variant has as many samples as the smaller source.
DATA_VARIANTS = ("trees", "injection", "both_equal", "trees_equal", "injection_equal")
POLICY_SAMPLES = 2  # of each test problem, whose errors are the policy's and not injected


def other_judges(settings: Settings) -> list[str]:
    """The ablations that judge test traces beside GeoPRM: the paper's form, unless it is that, and the control."""
    paper = [HARD_LABELS] if settings.prm_soft or settings.prm_ranking else []
    return [*paper, SHUFFLED] if settings.solver_ablations else []


def run_prm(experiment: Experiment, variant: str = GEOPRM) -> Run:
    """The SFT model of seed 0, with a head. All seeds share it."""
    settings = experiment.settings.model_copy(update={"seed": 0})
    sft, process = run_solver_sft(experiment, seed=0), run_process_data(experiment)
    if variant.endswith("_equal"):
        smaller = min(SOURCES, key=lambda source: _size(process_data(process, source)))
        variant = smaller if variant == f"{smaller}_equal" else variant  # the very same samples
    config = PrmConfig.of(settings, **({"prm_soft": False, "prm_ranking": 0} if variant == HARD_LABELS else {}))
    folder = run_folder(settings, "prm" if variant == GEOPRM else f"prm_{variant}")
    work, after = partial(_train, experiment.data, sft, process, variant), {"sft": sft, "process": process}
    inputs = continuing(sft, experiment.model) | {"method": variant}
    return Stage(folder, config, work, inputs, experiment.data, after).run(settings)


def _train(data: Problems, sft: Run, process: Run, variant: str, run: Run, config: PrmConfig, machine: Machine) -> None:
    rows = _chosen({source: process_data(process, source) for source in SOURCES}, variant)
    if not len(rows):
        raise InputError(
            f"{process.folder} has no samples for {run.folder.name}. Injection needs traces with boxes, and trees need "
            "a policy that is sometimes right: train SFT for longer, or set solver_ablations=false."
        )
    by_id = {p.id: p for p in (with_other_images(data.train) if variant == SHUFFLED else data.train)}
    steps = math.ceil(config.prm_epochs * math.ceil(len(rows) / config.prm_batch))
    rate = config.prm_learning_rate or config.sft_learning_rate
    schedule = schedule_for(config, machine, steps, config.prm_batch, rate, config.sft_warmup)
    ours: dict[str, Any] = {"soft": config.prm_soft, "ranking": config.prm_ranking, "classes": data.classes}
    folder, outcome_only = run.folder / "checkpoints", variant == OUTCOME_ONLY
    trainer = PRMTrainer(
        *open_solver(sft, machine), rows, by_id, schedule, folder, outcome_only, config.prm_tail, **ours
    )
    fit(run, trainer)
    distributed.on_main_process(lambda: save_file(trainer.head.state_dict(), run.folder / HEAD))
    write_json(run.folder / "data.json", {"samples": _size(rows), "images": len(rows)})
    if variant in (GEOPRM, SHUFFLED, HARD_LABELS):
        del trainer  # and its copy of the model
        judged = verdicts(open_prm(sft, run, machine), distributed.share(data.test), data.classes)
        write_json(run.folder / "verdicts.json", sorted(distributed.gathered(judged), key=lambda row: row["id"]))


def verdicts(prm: GeoPRM, problems: Sequence[Problem], classes: Sequence[str]) -> list[dict[str, Any]]:
    """Step confidences for true traces, for corrupted ones, and for samples of the policy that is on the model."""
    solver, rows = prm.solver, []
    at_once = solver.questions_at_once(len(KINDS) + POLICY_SAMPLES)
    for batch in track(batches(problems, at_once), "Judging test traces"):
        asked, found = list(zip(batch, solver.ask(batch), strict=True)), []
        for problem, start in asked:
            for tokens, error, kind in injected(solver, problem, start, classes, len(KINDS), KINDS):
                step = sum(end < error for end in solver.step_ends(tokens))
                found.append((problem, start.extend(tokens), {"kind": kind, "error_step": step}))
        plan = [(p, start, ("verdicts", p.id, number)) for p, start in asked for number in range(POLICY_SAMPLES)]
        sampled, starts, seeds = zip(*plan, strict=True)
        samples = grow(solver.backbone, starts, Sampling(solver.max_new_tokens), seeds)
        for problem, sample, value in zip(sampled, samples, outcomes(solver, sampled, samples), strict=True):
            found.append((problem, sample, {"kind": "own_right" if is_correct(problem.task, value) else "own_wrong"}))
        confidences = prm.steps([problem for problem, *_ in found], [trace for _, trace, _ in found])
        rows += [{"id": p.id, "steps": steps} | facts for (p, _, facts), steps in zip(found, confidences, strict=True)]
    return rows


def _size(rows: Dataset) -> int:
    return int(_counts(rows).sum())


def _counts(rows: Dataset) -> np.ndarray:
    return np.array(rows.with_format("numpy")["count"][:], dtype=int)


def _chosen(data: dict[str, Dataset], variant: str) -> Dataset:
    source = variant.removesuffix("_equal")
    rows = data[source] if source in data else concatenate_datasets(list(data.values()))
    if source == variant:
        return rows
    order, size = np.random.default_rng(0).permutation(len(rows)), min(map(_size, data.values()))
    counts = _counts(rows)[order]
    room = size - (counts.cumsum() - counts)  # before each row
    chosen = rows.select(order[room > 0], keep_in_memory=True)
    if not len(chosen):
        return chosen
    last = {name: column[: room[room > 0][-1]] for name, column in chosen[-1].items() if name != "count"}
    cut = Dataset.from_list([last | {"count": len(last["ids"])}], chosen.features)
    return concatenate_datasets([chosen.select(range(len(chosen) - 1)), cut])
