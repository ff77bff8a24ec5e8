"""The settings that every RL method shares, and EAR's."""

from typing import Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from georeason.settings.configs import Config, Share, TrainingConfig


class SamplingConfig(Config):
    grpo_temperature: PositiveFloat = 0.9


class GroupsConfig(Config):
    grpo_generations: int = Field(default=8, ge=2)


class UpdateConfig(Config):
    """How any method's samples become updates."""

    grpo_loss: Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "sapo"] = "grpo"
    grpo_updates: PositiveInt = 1  # on each step's samples
    grpo_clip_low: Share | None = None  # in place of the loss's own
    grpo_clip_high: NonNegativeFloat | None = None
    grpo_scaling: Literal["method", "group", "batch", "none"] = "method"
    grpo_resamples: NonNegativeInt = 0  # how often a group with equal rewards may be replaced


class GrpoConfig(TrainingConfig, SamplingConfig, UpdateConfig):
    grpo_learning_rate: PositiveFloat = 1e-5
    grpo_warmup: Share = 0.01
    grpo_beta: NonNegativeFloat = 0.0025


class PromptsConfig(GrpoConfig):
    grpo_prompts: PositiveInt = 4


class RlConfig(PromptsConfig):
    """All of RL that is not in the `Method`."""

    grpo_epochs: PositiveFloat = 1
    grpo_steps: PositiveInt | None = None  # in place of grpo_epochs
    grpo_validations: NonNegativeInt = 10


class EarMethodConfig(GroupsConfig):
    reward_tags: NonNegativeFloat = 0.3
    reward_valid_entity: NonNegativeFloat = 0.3
    reward_relation: NonNegativeFloat = 0.3
    reward_count_missed: bool = False


class EarConfig(RlConfig, EarMethodConfig):
    cold_start: bool = True  # whether GRPO starts from the SFT adapter
