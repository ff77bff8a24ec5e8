"""EAR's stage II as a `Method`: GRPO on groups of samples, with the entity-aware reward."""

from georeason.rewards import EarWeights, ear_reward_functions
from georeason.settings.rl import EarMethodConfig
from georeason.train.grpo import Groups
from georeason.train.method import Method


def ear_weights(config: EarMethodConfig) -> EarWeights:
    return EarWeights(
        config.reward_tags, config.reward_valid_entity, config.reward_relation, config.reward_count_missed
    )


def ear_method(config: EarMethodConfig) -> Method:
    return Method(explore=Groups(config.grpo_generations), rewards=ear_reward_functions(ear_weights(config)))


EAR = ear_method(EarMethodConfig())
