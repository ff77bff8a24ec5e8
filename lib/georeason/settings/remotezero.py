"""The settings of RemoteZero's stages."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from georeason.settings.configs import Config, CutConfig, QueriesConfig, SeedConfig, Share, Url
from georeason.settings.rl import GroupsConfig, PromptsConfig, SamplingConfig

SEGMENTER = "facebook/sam2.1-hiera-tiny"
SegmenterSide = Annotated[int, Field(ge=128, le=2048, multiple_of=32)]


def _phrases(values: Any) -> Any:
    """Make and the command pass text, such as "the ship, the bridge"."""
    return list(filter(None, map(str.strip, values.split(",")))) if isinstance(values, str) else values


class ZeroQueriesConfig(QueriesConfig):
    zero_chips: PositiveInt = 1  # the most from a training image of NWPU VHR-10
    zero_held_out_chips: PositiveInt = 1  # and from a validation or test image


class ZeroPromptConfig(Config):
    zero_instruction: str = ""
    zero_query_prefix: str = ""


class SegmenterConfig(Config):
    segmenter: str = SEGMENTER
    segmenter_side: SegmenterSide = 1024


class CropRewardConfig(SegmenterConfig):
    verifier: str = ""  # the first round's: a Hub name or a folder, or its name at `verifier_url`
    verifier_url: Url = ""
    verifier_question: str = Field(default="", pattern=r"^$|\{query\}")
    verifier_rivals: Annotated[tuple[str, ...], BeforeValidator(_phrases)] = ()  # these two are for CLIP and SigLIP
    verifier_side: int | None = Field(default=None, ge=14, le=2048)
    zero_padding: NonNegativeFloat = 0.15
    zero_penalty: NonNegativeFloat = 1
    zero_free_share: Share = 0.25
    tight_reward: bool = False


class VerifierRewardConfig(CropRewardConfig):
    # The most for a crop, where the verifier is another backbone.
    image_tokens: PositiveInt = CutConfig.model_fields["image_tokens"].default


class ZeroMethodConfig(GroupsConfig, CropRewardConfig):
    pass


class BestAnswersConfig(SeedConfig, SamplingConfig):
    zero_least_reward: NonNegativeFloat = 0.005  # a query whose best box earns no more is left out


class RoundConfig(PromptsConfig, BestAnswersConfig, ZeroMethodConfig):
    zero_update: Literal["grpo", "imitation"] = "grpo"
    zero_epochs: PositiveFloat = 2  # these two are of imitation
    zero_batch: PositiveInt = 8
    zero_steps: PositiveInt | None = None  # a round's, in place of one epoch
    zero_learning_rate: PositiveFloat | None = None  # in place of grpo_learning_rate
    zero_evolve: bool = True
    zero_growing: bool = False
    zero_labels: bool = False


class PerturbationConfig(CropRewardConfig):
    contest_objects: PositiveInt = 200
    contest_segmenter_side: SegmenterSide | None = None  # in place of segmenter_side, for images larger than chips


class RemoteZeroSettings(ZeroQueriesConfig, ZeroPromptConfig, RoundConfig, PerturbationConfig):
    """Its own fields choose which stages run."""

    zero_rounds: PositiveInt = 6
    tight_rounds: PositiveInt = 2  # the last ones; those before use the paper's reward
