"""GeoSolver's policy before RL: its base model, and SFT on stepwise traces."""

import math
from functools import cached_property
from typing import Any

from peft import PeftModel

from georeason.data.examples import by_image, write_records
from georeason.errors import InputError
from georeason.pipeline.data import is_nwpu
from georeason.pipeline.ear import taught_model
from georeason.pipeline.models import describe_model, open_policy
from georeason.pipeline.problems import Problems
from georeason.pipeline.runs import Run, run_folder, stage
from georeason.pipeline.training import fit, schedule_for
from georeason.settings import Settings
from georeason.solver import Solver
from georeason.tasks.traces import INSTRUCTION
from georeason.train.lora import load_weights, new_adapter
from georeason.train.sft import SupervisedTrainer


class Workshop:
    """The settings and data of GeoSolver's stages, and the one copy of the base weights that they all use."""

    def __init__(self, settings: Settings, data: Problems) -> None:
        rank = settings.solver_lora_rank or settings.lora_rank
        lora = {"lora_rank": rank, "lora_alpha": settings.lora_alpha * rank / settings.lora_rank}
        self.settings, self.data = settings.model_copy(update=lora), data
        self.current_adapter: PeftModel = None

    @cached_property
    def model(self) -> dict[str, Any]:
        """A backbone that cannot point as it comes starts from EAR's SFT run."""
        settings = self.settings
        if settings.location_tokens and not is_nwpu(settings):
            raise InputError(f"{settings.backbone} learns to point from NWPU alone. Choose another backbone.")
        model = taught_model(settings) if settings.location_tokens else describe_model(settings, None, words=True)
        own = {"instruction": settings.solver_instruction or INSTRUCTION, "stepwise": True}
        return model | own | {"max_new_tokens": settings.solver_max_tokens, "data": self.data.fingerprint}

    @cached_property
    def solver(self) -> Solver:
        solver = open_policy(self.model, self.settings.folder, self.settings.token_budget)
        assert isinstance(solver, Solver)
        return solver

    def adapter(self, run: Run | None, seed: int = 0, dropout: float = 0.0) -> PeftModel:
        """Put a run's adapter on the base weights, or a new one, in place of any that they had."""
        if self.current_adapter:
            self.current_adapter.unload()
        rank, alpha = self.settings.lora_rank, self.settings.lora_alpha
        adapter = self.current_adapter = new_adapter(self.solver.backbone, rank, alpha, dropout, seed)
        if run:
            load_weights(adapter, run.adapter)
        return adapter.eval()


def run_solver_sft(shop: Workshop, seed: int | None = None) -> Run:
    """Every training problem's trace, to the last step: the paper picks no checkpoint."""
    settings = shop.settings.model_copy(update={} if seed is None else {"seed": seed})
    inputs = shop.model | settings.named("seed", "optimizer", "weight_decay", "lora_", "solver_sft_")
    inputs |= settings.named("sft_learning_rate", "sft_warmup", "sft_dropout")
    with stage(run_folder(settings, "solver_sft"), inputs, settings) as run:
        if not run.finished:
            solver, problems = shop.solver, shop.data.train
            solver.check_lengths(problems, settings.sft_max_length, taught=True)
            taught = Run(run.folder.with_name(shop.model["taught"])) if "taught" in shop.model else None
            adapter = shop.adapter(taught, settings.seed, settings.sft_dropout)
            steps = math.ceil(
                settings.solver_sft_epochs * math.ceil(len(by_image(problems)) / settings.solver_sft_batch)
            )
            schedule = schedule_for(
                settings, "sft", steps, settings.solver_sft_batch, settings.solver_sft_learning_rate
            )
            fit(run, SupervisedTrainer(solver, adapter, problems, schedule, run.folder / "checkpoints"))
            write_records(run.folder / "predictions.jsonl", solver.predict(shop.data.test))
    return run
