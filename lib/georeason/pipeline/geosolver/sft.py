"""GeoSolver's policy before RL: its base model, and SFT on stepwise traces."""

from functools import cached_property, partial
from typing import Any

from peft import PeftModel

from georeason.geosolver.prm import GeoPRM, attach_prm
from georeason.geosolver.solver import Solver
from georeason.pipeline.ear import taught_model
from georeason.pipeline.evaluation import store_test_answers
from georeason.pipeline.geosolver.problems import Problems
from georeason.pipeline.models import describe_model, open_policy
from georeason.pipeline.sources import is_nwpu
from georeason.pipeline.training import fine_tune, open_learner, refuse_all_weights, save_adapter
from georeason.runs.folders import Run, run_folder
from georeason.runs.stages import Stage
from georeason.settings.combined import Settings
from georeason.settings.configs import Machine, SftConfig
from georeason.settings.geosolver import SolverSftConfig
from georeason.support.errors import InputError
from georeason.support.files import write_json
from georeason.train.adapters import load_adapter


class Experiment:
    """The settings, data and base model that GeoSolver's stages share."""

    def __init__(self, settings: Settings, data: Problems) -> None:
        refuse_all_weights(settings, "GeoSolver")
        rank = settings.solver_lora_rank or settings.lora_rank
        lora = {"lora_rank": rank, "lora_alpha": settings.lora_alpha * rank / settings.lora_rank}
        self.settings, self.data = settings.model_copy(update=lora), data

    @cached_property
    def model(self) -> dict[str, Any]:
        """A backbone that cannot point as it comes starts from EAR's SFT run."""
        settings = self.settings
        if settings.location_tokens and not is_nwpu(settings):
            raise InputError(f"{settings.backbone} learns to point from NWPU alone. Choose another backbone.")
        model = taught_model(settings) if settings.location_tokens else describe_model(settings, None, words=True)
        prompt = {"instruction": settings.solver_instruction or self.data.instruction, "stepwise": True}
        return model | prompt | {"max_new_tokens": settings.solver_max_tokens}


def open_solver(run: Run, machine: Machine) -> tuple[Solver, PeftModel]:
    """A run's policy, with its adapter."""
    solver = open_policy(run.record["inputs"], machine.folder, machine.token_budget)
    assert isinstance(solver, Solver)
    return solver, load_adapter(solver.backbone, run.adapter).eval()


def open_prm(policy: Run, prm: Run, machine: Machine) -> GeoPRM:
    """On one copy of the base weights. Its `solver` is the policy."""
    return attach_prm(*open_solver(policy, machine), prm)


def run_solver_sft(experiment: Experiment, seed: int | None = None) -> Run:
    """By default on every training problem's trace, and to the last step: the paper picks no checkpoint."""
    settings = experiment.settings.model_copy(update={} if seed is None else {"seed": seed})
    folder, work = run_folder(settings, "solver_sft"), partial(_fine_tune, experiment.data)
    return Stage(folder, SolverSftConfig.of(settings), work, experiment.model, experiment.data).run(settings)


def _fine_tune(data: Problems, run: Run, config: SolverSftConfig, machine: Machine) -> None:
    model = run.record["inputs"]
    taught = Run(run.folder.with_name(model["taught"])) if "taught" in model else None
    solver, adapter = open_learner(model, config, machine, taught, config.sft_dropout)
    if config.solver_released:  # it is trained already. Its new adapter changes nothing, and later stages start from it
        write_json(run.folder / "log.json", [])
        save_adapter(run, adapter)
        store_test_answers(run, solver, data)
        return
    sizes = {name: getattr(config, f"solver_{name}") for name in ("sft_epochs", "sft_batch", "sft_validations")}
    rate = config.solver_sft_learning_rate or config.sft_learning_rate
    sft = SftConfig.of(config, **sizes, sft_learning_rate=rate, sft_all=True, sft_share=config.solver_reasoning_share)
    fine_tune(run, (solver, adapter), data, sft, machine)
