"""Process-aware Tree-GRPO as a `Method`, and the other rows of the paper's alignment ablation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from peft import PeftModel

from georeason.data.examples import Example
from georeason.engine import Rollout
from georeason.engine.policy import Policy
from georeason.geosolver.look.verifier import LookScorer, SecondLook
from georeason.geosolver.solver import outcomes
from georeason.geosolver.tasks.problems import as_problems
from georeason.geosolver.tree_grpo import EntropyTree, tree_advantages
from georeason.geosolver.verifiers import Verifier, attach_verifier
from georeason.rewards.process import average_process_score, process_aware
from georeason.runs.folders import Run, model_run
from georeason.settings.geosolver import DROP_PENALTY, DROP_THRESHOLD, AlignmentConfig, TreeConfig, TreeMethodConfig
from georeason.train.grpo import Groups, group_advantages
from georeason.train.method import Method

FULL = "tree_grpo"
# Whether each variant grows trees, and what it changes of `ProcessReward`.
VARIANTS: dict[str, tuple[bool, dict[str, Any]]] = {
    "grpo": (False, {"prm": None}),
    "grpo_average_score": (False, {"average": True}),
    "grpo_drop_penalty": (False, {}),
    "tree_only": (True, {"prm": None}),
    FULL: (True, {}),
}


@dataclass(frozen=True)
class TaskReward:
    """A reward function: each task's outcome, adjusted by the reward model if there is one."""

    policy: Policy
    prm: Verifier | None = None
    adjust: Callable[[float, Sequence[float]], float] = process_aware

    def __call__(
        self,
        records: Sequence[Example],
        rollouts: Sequence[Rollout],
        log_metric: Callable[[str, float], None] = lambda *_: None,
        **_: Any,
    ) -> list[float]:
        found = outcomes(self.policy, problems := as_problems(records), rollouts)
        log_metric("outcome", fmean(found))
        judge = LookScorer(self.prm, self.policy) if isinstance(self.prm, SecondLook) else self.prm
        return list(map(self.adjust, found, judge.steps(problems, rollouts))) if judge else found


@dataclass(frozen=True)
class ProcessReward:
    """The reward by its settings. `prm` is a GeoPRM's run or a second look's; without one, a leaf earns its outcome."""

    prm: Run | Path | str | None = None
    drop_threshold: float = DROP_THRESHOLD
    drop_penalty: float = DROP_PENALTY
    average: bool = False  # add the mean confidence, in place of the penalty for a drop

    def inputs(self) -> dict[str, Any]:
        return {"prm": self.prm and (self.prm if isinstance(self.prm, Run) else model_run(self.prm)).key}

    def bind(self, policy: Policy, adapter: PeftModel) -> TaskReward:
        drop = partial(process_aware, threshold=self.drop_threshold, penalty=self.drop_penalty)
        prm = attach_verifier(policy, adapter, model_run(self.prm)) if self.prm else None
        return TaskReward(policy, prm, average_process_score if self.average else drop)


def entropy_tree(config: TreeConfig) -> EntropyTree:
    return EntropyTree(config.tree_chains, config.tree_forks, config.tree_continuations, config.tree_iterations)


def tree_grpo_method(config: TreeMethodConfig, prm: Run | Path | None = None) -> Method:
    reward = ProcessReward(prm, config.drop_threshold, config.drop_penalty)
    return Method(explore=entropy_tree(config), rewards=[reward], advantages=tree_advantages)


def variant_method(config: AlignmentConfig, prm: Run, variant: str, full: Method | None = None) -> Method:
    """Tree-GRPO, or `full` in its place, without the parts that this variant leaves out."""
    method = full or tree_grpo_method(config, prm)
    trees, changes = VARIANTS[variant]
    rewards = [replace(reward, **changes) if isinstance(reward, ProcessReward) else reward for reward in method.rewards]
    method = replace(method, rewards=rewards)
    return method if trees else replace(method, explore=Groups(config.grpo_generations), advantages=group_advantages)


def sampled_tokens(run: Run) -> int:
    return round(sum(entry.get("sampled_tokens", 0) for entry in run.log))


TREE_GRPO = tree_grpo_method(TreeMethodConfig())
