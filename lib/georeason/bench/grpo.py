"""Whole GRPO steps at the EAR paper's shape, ours and TRL's: with EAR's reward, or with RemoteZero's crops."""

import random
from pathlib import Path
from typing import Any

from peft import PeftModel

from georeason.bench.peer import trl_dataset, trl_trainer
from georeason.bench.workload import (
    BETA,
    NEW_TOKENS,
    PEER_MICRO_BATCH,
    QUERY,
    RATE,
    SIDE,
    TEMPERATURE,
    Job,
    never_stop,
    new_backbone,
    varied_reward,
)
from georeason.boxes import Box
from georeason.policy import Policy
from georeason.rewards import RewardFunction, ear_reward_functions
from georeason.rewards.verifier import CropReward
from georeason.train.grpo import Groups
from georeason.train.loop import Schedule
from georeason.train.lora import Snapshot, new_adapter
from georeason.train.rl import RLTrainer
from georeason.verifiers import LocalVerifier

PROMPTS, GENERATIONS = 4, 8
BOX_SIDES = (80, 400)


def ours(job: Job, crops: bool = False) -> None:
    policy, adapter, schedule, method = _setting(job, crops)
    never_stop(policy.backbone)
    problems = job.problems(PROMPTS)
    job.train(RLTrainer(policy, adapter, problems, schedule, job.folder, explore=Groups(GENERATIONS), **method))


def theirs(job: Job, crops: bool = False) -> None:
    policy, adapter, schedule, method = _setting(job, crops)
    problems = job.problems(PROMPTS)
    dataset = trl_dataset(policy, problems, [p.entities for p in problems]).add_column("id", [p.id for p in problems])
    method |= {"generations": GENERATIONS, "micro_batch": PEER_MICRO_BATCH, "suppress": never_stop(policy.backbone)}
    job.train(trl_trainer(policy, adapter, dataset, schedule, job.folder, **method))


def _setting(job: Job, crops: bool) -> tuple[Policy, PeftModel, Schedule, dict[str, Any]]:
    policy = Policy(backbone := new_backbone(), NEW_TOKENS)
    adapter = new_adapter(backbone, rank=8, alpha=32)
    rewards = [_crop_reward(policy, adapter, job.folder)] if crops else [*ear_reward_functions(), varied_reward]
    method = {"rewards": rewards, "temperature": TEMPERATURE, "beta": BETA}
    return policy, adapter, Schedule(job.steps + 1, PROMPTS, RATE), method


def _crop_reward(policy: Policy, adapter: PeftModel, folder: Path) -> RewardFunction:
    """Random weights write no box, so each sample is given one. Both sides verify the same crops, all different."""
    reward = CropReward(LocalVerifier(policy.backbone, weights=Snapshot(adapter)), policy.answers_in_pixels)
    rng = random.Random(0)

    def box() -> Box:
        width, height = rng.randint(*BOX_SIDES), rng.randint(*BOX_SIDES)
        x, y = rng.randint(0, SIDE - width), rng.randint(0, SIDE - height)
        return x, y, x + width, y + height

    def crops(id: list[str], **_: Any) -> list[float]:
        paths = [folder / f"{name}.jpg" for name in id]
        return [parts.total for parts in reward.parts([box() for _ in id], paths, [QUERY] * len(id))]

    return crops
