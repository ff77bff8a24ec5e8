"""Whole GRPO steps, ours and TRL's: with EAR's reward, or with RemoteZero's crops."""

import itertools
import random
from dataclasses import replace
from typing import Any

from peft import PeftModel

from georeason.bench.peer import trl_dataset, trl_trainer
from georeason.bench.workload import BETA, PEER_MICRO_BATCH, QUERY, TEMPERATURE, Job, varied_reward
from georeason.data.boxes import Box
from georeason.engine.policy import Policy
from georeason.remotezero.reward import CropReward
from georeason.remotezero.verifiers import LocalVerifier
from georeason.rewards import RewardFunction, ear_reward_functions
from georeason.settings.rl import UpdateConfig
from georeason.train.adapters import FrozenAdapter, new_adapter
from georeason.train.grpo import Groups
from georeason.train.loop import Schedule
from georeason.train.method import Method
from georeason.train.rl import RLTrainer

GENERATIONS = 8
SPARE = 50  # times as many images for dynamic sampling, so that one drawn at random is seldom in the vision cache
BOX_SIDES = (0.1, 0.5)  # of the image's


def ours(job: Job, crops: bool = False, **options: Any) -> None:
    policy, adapter, schedule, method = _setting(job, crops, **options)
    job.load.set_lengths(policy.backbone)
    spare = SPARE if method["options"].grpo_resamples else 1
    problems = replace(job, steps=spare * job.steps).problems()
    if spare > 1:
        method["rewards"] = [*ear_reward_functions(), _every_other_time()]
    rl = Method(explore=Groups(GENERATIONS), rewards=method.pop("rewards"))
    job.train(RLTrainer(policy, adapter, problems, schedule, job.folder, rl, record=job.folder, **method))


def theirs(job: Job, crops: bool = False, **options: Any) -> None:
    policy, adapter, schedule, method = _setting(job, crops, **options)
    problems = job.problems()
    dataset = trl_dataset(policy, problems, [p.entities for p in problems]).add_column("id", [p.id for p in problems])
    method |= {
        "generations": GENERATIONS,
        "micro_batch": PEER_MICRO_BATCH,
        "suppress": job.load.set_lengths(policy.backbone),
    }
    if job.load.trains == "all":  # it takes the model itself, and loads its KL reference from a folder
        policy.backbone.save(job.folder / "model")
        adapter = policy.backbone.model
        adapter.config.name_or_path = str(job.folder / "model")
    trainer, chosen = trl_trainer(policy, adapter, dataset, schedule, job.folder, **method), method["options"]
    if chosen.grpo_resamples:  # TRL has no dynamic sampling. The least that it would cost there is to generate again
        generate = trainer._generate
        trainer._generate = lambda prompts: [generate(prompts), generate(prompts)][1]

    def hand_over() -> None:
        if trainer.state.global_step % chosen.grpo_updates == 0:  # its steps are updates
            job.hand_over()

    replace(job, hand_over=hand_over).train(trainer)


def _setting(
    job: Job, crops: bool, reward: RewardFunction = varied_reward, **options: Any
) -> tuple[Policy, PeftModel, Schedule, dict[str, Any]]:
    policy = Policy(backbone := job.load.backbone(), job.load.new_tokens)
    adapter = new_adapter(backbone, rank=8, alpha=32, trains=job.load.trains)
    rewards = [_crop_reward(policy, adapter, job)] if crops else [*ear_reward_functions(), reward]
    method = {"rewards": rewards, "temperature": TEMPERATURE, "beta": BETA, "options": UpdateConfig(**options)}
    return policy, adapter, job.schedule, method


async def asynchronous_reward(completion_ids: list[list[int]], log_extra: Any, **_: Any) -> list[float]:
    log_extra("length", list(map(len, completion_ids)))
    return varied_reward(completion_ids)


def _every_other_time() -> RewardFunction:
    """Each step's first groups earn equal rewards, so that it samples twice."""
    varies = itertools.cycle([0, 1])

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return varied_reward(completion_ids) if next(varies) else [0.0] * len(completion_ids)

    return reward


def _crop_reward(policy: Policy, adapter: PeftModel, job: Job) -> RewardFunction:
    """Random weights write no box, so each sample is given one. Both sides verify the same crops, all different."""
    reward = CropReward(
        LocalVerifier(policy.backbone, weights=FrozenAdapter.copy_of(adapter)), policy.answers_in_pixels
    )
    rng, side = random.Random(0), job.load.side

    def box() -> Box:
        width, height = (round(side * rng.uniform(*BOX_SIDES)) for _ in "wh")
        x, y = rng.randint(0, side - width), rng.randint(0, side - height)
        return x, y, x + width, y + height

    def crops(id: list[str], **_: Any) -> list[float]:
        paths = [job.folder / f"{name}.jpg" for name in id]
        return [parts.total for parts in reward.parts([box() for _ in id], paths, [QUERY] * len(id))]

    return crops
