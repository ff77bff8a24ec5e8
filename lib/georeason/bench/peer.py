"""Stock `trl.GRPOTrainer`, set to compute what our trainer computes. It is both the peer and the oracle."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, Image, List
from peft import PeftModel
from trl import GRPOConfig, GRPOTrainer

from georeason.data.examples import Example
from georeason.engine.policy import Policy
from georeason.rewards import RewardFunction
from georeason.settings.rl import UpdateConfig
from georeason.train.loop import Schedule

# Our losses and their own clipping, in TRL's words.
LOSSES: dict[str, dict[str, Any]] = {
    "grpo": {"loss_type": "grpo", "epsilon_high": 0.2},
    "dr_grpo": {"loss_type": "dr_grpo", "epsilon_high": 0.2},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo"},
    "sapo": {"loss_type": "sapo"},
}


def trl_options(options: UpdateConfig) -> dict[str, Any]:
    """Keywords for `GRPOConfig`. TRL has no dynamic sampling, so `grpo_resamples` has none."""
    settings = LOSSES[options.grpo_loss] | {"num_iterations": options.grpo_updates}
    settings["scale_rewards"] = "group" if options.grpo_scaling == "method" else options.grpo_scaling
    if options.grpo_clip_low is not None:
        settings["epsilon"] = options.grpo_clip_low
    if options.grpo_clip_high is not None:  # for CISPO, TRL takes the cap itself
        settings["epsilon_high"] = options.grpo_clip_high + (options.grpo_loss == "cispo")
    return settings


def trl_dataset(policy: Policy, examples: Sequence[Example], entities: Sequence[Any]) -> Dataset:
    """Our prompt in TRL's format. `entities` are each example's, in the model's frame."""
    rows = [
        {"prompt": policy.conversation(example.query, len(example.all_images)), "entities": truth}
        | {"images": list(map(str, example.all_images))}
        for example, truth in zip(examples, entities, strict=True)
    ]
    return Dataset.from_list(rows).cast_column("images", List(Image()))


def trl_trainer(
    policy: Policy,
    adapter: PeftModel,
    dataset: Dataset,
    schedule: Schedule,
    folder: Path,
    *,
    rewards: Sequence[RewardFunction],
    generations: int,
    temperature: float,
    beta: float,
    micro_batch: int,
    suppress: Sequence[int] = (),
    options: UpdateConfig = UpdateConfig(),  # noqa: B008  # it is frozen
) -> GRPOTrainer:
    settings = schedule.arguments(folder) | trl_options(options)
    settings |= {
        "max_steps": schedule.steps * options.grpo_updates,  # its steps are updates
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": schedule.batch_size * generations // micro_batch,
        "num_generations": generations,
        "max_completion_length": policy.max_new_tokens,
        "temperature": temperature,
        "beta": beta,
        "use_bias_correction_kl": False,
        "disable_dropout": True,
        "shuffle_dataset": False,
        "generation_kwargs": {"suppress_tokens": list(suppress)},
    }
    if torch.cuda.is_available():
        settings["bf16"] = True  # autocast, without which its LoRA products would be in fp32
    else:
        settings["pad_to_multiple_of"] = None  # padding only costs time on a CPU
    return GRPOTrainer(
        adapter, list(rewards), GRPOConfig(**settings), dataset, processing_class=policy.backbone.processor
    )
