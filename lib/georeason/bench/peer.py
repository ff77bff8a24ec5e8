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
from georeason.train.loop import Schedule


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
) -> GRPOTrainer:
    settings = schedule.arguments(folder) | {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": schedule.batch_size * generations // micro_batch,
        "num_generations": generations,
        "max_completion_length": policy.max_new_tokens,
        "temperature": temperature,
        "beta": beta,
        "loss_type": "grpo",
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
