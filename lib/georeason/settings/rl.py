"""The settings that every RL method shares, and EAR's."""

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


class GrpoConfig(TrainingConfig, SamplingConfig):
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
