"""Process-aware Tree-GRPO, and the other rows of the GeoSolver paper's alignment ablation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

from georeason.data.examples import write_records
from georeason.engine import Rollout
from georeason.pipeline.prm import open_prm, run_prm
from georeason.pipeline.process import entropy_tree
from georeason.pipeline.runs import Run, run_folder, stage
from georeason.pipeline.solver import Workshop, run_solver_sft
from georeason.pipeline.training import fit, schedule_for
from georeason.prm import GeoPRM
from georeason.rewards.process import average_process_score, process_aware
from georeason.solver import Solver
from georeason.tasks.problems import Problem
from georeason.train.budget import BudgetedTrainer
from georeason.train.grpo import Groups, group_advantages
from georeason.train.rl import RLTrainer
from georeason.train.tree_grpo import tree_advantages

FULL = "tree_grpo"
# Whether each variant grows trees, and what it does with GeoPRM's confidences.
VARIANTS = {
    "grpo": (False, ""),
    "grpo_average_score": (False, "average"),
    "grpo_drop_penalty": (False, "drop"),
    "tree_only": (True, ""),
    FULL: (True, "drop"),
}
MOST_STEPS = 100  # of a variant with a token budget, in units of the full method's steps


@dataclass(frozen=True)
class TaskReward:
    """Each task's outcome, adjusted by the reward model if there is one."""

    solver: Solver
    prm: GeoPRM | None = None
    adjust: Callable[[float, Sequence[float]], float] = process_aware

    def __call__(
        self,
        records: Sequence[Problem],
        rollouts: Sequence[Rollout],
        log_metric: Callable[[str, float], None],
        **_: Any,
    ) -> list[float]:
        outcomes = self.solver.outcomes(records, rollouts)
        log_metric("outcome", fmean(outcomes))
        return list(map(self.adjust, outcomes, self.prm.steps(records, rollouts))) if self.prm else outcomes


def sampled_tokens(run: Run) -> int:
    return round(sum(entry.get("sampled_tokens", 0) for entry in run.log))


def run_alignment(shop: Workshop, variant: str = FULL) -> Run:
    """The full method runs `solver_steps` updates. Another variant runs until it has sampled as many tokens."""
    settings, (trees, use) = shop.settings, VARIANTS[variant]
    sft, judge = run_solver_sft(shop), run_prm(shop) if use else None
    budget = None if variant == FULL else sampled_tokens(run_alignment(shop))
    inputs = shop.model | {"sft": sft.key, "prm": judge and judge.key, "budget": budget, "method": variant}
    inputs |= settings.named("solver_steps", "solver_prompts", "solver_learning_rate", "tree_", "drop_")
    inputs |= settings.named("grpo_generations", "grpo_learning_rate", "grpo_warmup", "grpo_beta", "grpo_temperature")
    with stage(run_folder(settings, variant), inputs, settings) as run:
        if not run.finished:
            prm = open_prm(shop, judge, sft) if judge else None
            adapter = shop.current_adapter if judge else shop.adapter(sft)
            drop = partial(process_aware, threshold=settings.drop_threshold, penalty=settings.drop_penalty)
            steps = settings.solver_steps * (MOST_STEPS if budget else 1)
            schedule = schedule_for(settings, "grpo", steps, settings.solver_prompts, settings.solver_learning_rate)
            kind = partial(BudgetedTrainer, budget=budget, warmup=schedule.warmup) if budget else RLTrainer
            trainer = kind(
                shop.solver,
                adapter,
                shop.data.train,
                schedule,
                run.folder / "checkpoints",
                explore=entropy_tree(settings) if trees else Groups(settings.grpo_generations),
                rewards=[TaskReward(shop.solver, prm, average_process_score if use == "average" else drop)],
                advantages=tree_advantages if trees else group_advantages,
                temperature=settings.grpo_temperature,
                beta=settings.grpo_beta,
            )
            fit(run, trainer)
            write_records(run.folder / "predictions.jsonl", shop.solver.predict(shop.data.test))
    return run
