"""The second look's stage: crops of the policy's own boxes, and a head that learns how right each one is."""

import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from georeason.data.boxes import Box
from georeason.engine import Sampling, grow
from georeason.geosolver.look.claims import Claim, claims_of, moved, nearest_truth
from georeason.geosolver.look.head import fit_head, target, word_ids
from georeason.geosolver.look.verifier import LOOK, is_look, open_crops, save_look, stored_look
from georeason.geosolver.solver import Solver
from georeason.geosolver.tasks.metrics import MEANS
from georeason.geosolver.tasks.problems import Problem
from georeason.geosolver.verifiers import Verifier
from georeason.pipeline.geosolver.problems import Problems
from georeason.pipeline.geosolver.sft import Experiment, open_solver, run_solver_sft
from georeason.pipeline.models import continuing, load_policy, load_prm
from georeason.runs.content import model_content
from georeason.runs.folders import Run, run_folder
from georeason.runs.shards import in_shards, shards
from georeason.runs.stages import Stage
from georeason.settings.configs import Machine
from georeason.settings.geosolver import LookConfig
from georeason.support import distributed
from georeason.support.batching import batches, spread
from georeason.support.errors import InputError
from georeason.support.files import write_json

SHARD = 128  # problems
TEMPERATURE = 0.8


def run_look(experiment: Experiment) -> Run:
    """From the SFT policy of seed 0, on training problems. All seeds share it."""
    settings, sft = experiment.settings.model_copy(update={"seed": 0}), run_solver_sft(experiment, seed=0)
    encoder = model_content(settings.look_encoder) if settings.look_encoder else {}
    inputs = continuing(sft, experiment.model) | {"encoder_model": encoder}
    folder, work = run_folder(settings, "look"), partial(_train, experiment.data, sft)
    return Stage(folder, LookConfig.of(settings), work, inputs, experiment.data, {"sft": sft}).run(settings)


def can_look(experiment: Experiment) -> bool:
    """Whether one is wanted, and has boxes to learn from and a frozen encoder. It says what is missing."""
    if not (settings := experiment.settings).solver_look:
        return False
    if not (able := bool(_with_boxes(experiment.data) and (settings.look_encoder or settings.trains == "language"))):
        print("No second look: it needs training problems with boxes, and look_encoder if the tower trains.")
    return able


def load_verifier(run: Run) -> Verifier:
    """A second look or a GeoPRM, with base weights of its own, so that it can guide any generator."""
    return stored_look(run, partial(load_policy, run)) if is_look(run) else load_prm(run)


def _with_boxes(data: Problems) -> list[Problem]:
    return [p for p in data.train if p.task in MEANS["spatial"] and (p.entities or p.boxes or p.evidence)]


def _train(data: Problems, sft: Run, run: Run, config: LookConfig, machine: Machine) -> None:
    if not (problems := spread(_with_boxes(data), config.look_problems)):
        raise InputError(f"A second look learns from boxes, and {data.path} has no training problem with any.")
    (solver, _), classes = open_solver(sft, machine), data.classes
    seen: dict[str, Any] = {"side": config.look_side, "encoder": config.look_encoder, "layers": config.look_layers}
    seen["revision"] = run.inputs["encoder_model"].get("revision")
    crops = open_crops(lambda: solver, **seen)

    def write(part: Sequence[Problem], path: Path) -> None:
        found = solver.in_batches(part, config.look_samples + 1, partial(_claims, solver, config))
        pairs = [(problem, claim) for problem, claims in zip(part, found, strict=True) for claim in claims]
        tensors = {
            "words": torch.tensor([word_ids(claim.words, problem.query) for problem, claim in pairs]),
            "targets": torch.tensor([target(c.box, nearest_truth(problem, c, classes)) for problem, c in pairs]),
        }
        features = {"features": crops([(p.image, claim.box) for p, claim in pairs])[0].contiguous()} if pairs else {}
        save_file(tensors | features, path)

    def fit() -> None:
        if not (parts := [part for part in map(load_file, shards(folder, ".safetensors")) if "features" in part]):
            raise InputError(f"No trace of {data.path} writes a box, so a second look has nothing to learn from.")
        tensors = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        save_look(fit_head(**tensors, steps=config.look_steps), seen, run.folder / LOOK)
        write_json(run.folder / "data.json", {"samples": len(tensors["words"]), "problems": len(problems)})

    folder = run.folder / "checkpoints"  # which goes when the run has finished
    in_shards(folder, ".safetensors", problems, SHARD, write, "Taking crops")
    distributed.on_main_process(fit)


def _claims(solver: Solver, config: LookConfig, problems: Sequence[Problem]) -> list[list[Claim]]:
    """Each problem's distinct boxes: the policy's samples', and the true trace's, moved at random."""
    count, truths = config.look_samples, solver.targets(problems)
    starts = [truth.start for truth in truths for _ in range(count)]
    seeds = [("look", problem.id, number) for problem in problems for number in range(count)]
    samples, found = grow(solver.backbone, starts, Sampling(solver.max_new_tokens, TEMPERATURE), seeds), []
    for problem, truth, own in zip(problems, truths, batches(samples, count), strict=True):
        rng = random.Random(problem.id)
        claims: dict[Box, Claim] = {claim.box: claim for sample in own for claim in claims_of(solver, sample)}
        found.append([*claims.values(), *(moved(c, rng) for c in claims_of(solver, truth) * config.look_jitters)])
    return found
