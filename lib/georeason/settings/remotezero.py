"""The settings of RemoteZero's stages."""

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from georeason.settings.configs import Config, Share, Url
from georeason.settings.rl import GroupsConfig, PromptsConfig

SEGMENTER = "facebook/sam2.1-hiera-tiny"


class ZeroPromptConfig(Config):
    zero_instruction: str = ""
    zero_query_prefix: str = ""


class SegmenterConfig(Config):
    segmenter: str = SEGMENTER
    segmenter_side: int = Field(default=1024, ge=128, le=2048, multiple_of=32)


class CropRewardConfig(SegmenterConfig):
    verifier: str = ""  # the first round's: a Hub name or a folder, or its name at `verifier_url`
    verifier_url: Url = ""
    verifier_question: str = Field(default="", pattern=r"^$|\{query\}")
    zero_padding: NonNegativeFloat = 0.15
    zero_penalty: NonNegativeFloat = 1
    zero_free_share: Share = 0.25
    tight_reward: bool = False


class ZeroMethodConfig(GroupsConfig, CropRewardConfig):
    pass


class RoundConfig(PromptsConfig, ZeroMethodConfig):
    zero_steps: PositiveInt | None = None  # a round's, in place of one epoch
    zero_learning_rate: PositiveFloat | None = None  # in place of grpo_learning_rate
    zero_evolve: bool = True
    zero_growing: bool = False
    zero_labels: bool = False


class PerturbationConfig(CropRewardConfig):
    contest_objects: PositiveInt = 200


class RemoteZeroSettings(ZeroPromptConfig, RoundConfig, PerturbationConfig):
    """Its own fields choose which stages run."""

    zero_rounds: PositiveInt = 6
    tight_rounds: PositiveInt = 2  # the last ones; those before use the paper's reward
