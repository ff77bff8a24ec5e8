"""The settings of the machine, the data, the base model and SFT. Each is declared once, with the stages it changes.

A stage's work is given its configuration, all of which is in the run's identity, and `Machine`, which changes no
result. It is never given `Settings`, so it cannot read a setting that its identity leaves out.
"""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

DEMO, RANDOM = "demo", "random:"  # checkpoints that are made on the spot


def _holds_no_secret(url: str) -> str:
    """Settings are stored with every run."""
    if url and not re.fullmatch(r"https?://[^@?#\s]+", url):
        raise ValueError("must be an http(s) address without a password or query. Put the key in GEOREASON_API_KEY")
    return url


def split_list(values: Any) -> Any:
    """Make and papermill pass text, such as 3,2,1."""
    return re.findall(r"[^,\s\[\]()]+", str(values)) if isinstance(values, str | int) else values


Share = Annotated[float, Field(ge=0, le=1)]
Trains = Literal["language", "projector", "tower", "all"]
Url = Annotated[str, AfterValidator(_holds_no_secret)]


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    @classmethod
    def of(cls, settings: "Config", **changes: Any) -> Self:
        """This configuration's part of a larger one."""
        return cls(**{name: getattr(settings, name) for name in cls.model_fields if name not in changes}, **changes)


class LengthConfig(Config):
    sft_max_length: PositiveInt = 2048  # EAR refuses a longer example, and GeoSolver's SFT may leave one out


class Machine(LengthConfig):
    """Where and how a stage runs. These change its time and memory, or stop it, but never its result."""

    profile: str
    out: Path
    gpus: PositiveInt = 1  # processes that make starts for a training notebook
    token_budget: PositiveInt = 4096
    activation_checkpointing: bool = False
    report_to: Literal["none", "tensorboard", "wandb"] = "none"
    grpo_max_length: PositiveInt = 1536

    @property
    def folder(self) -> Path:
        return self.out / self.profile


# Data


class SourceConfig(Config):
    data: str = ""  # an examples file, a published set, or a folder of grounding sets
    generated: bool = False
    download: bool = False  # fetch NWPU VHR-10 when `data` is empty
    paper_data: bool = False  # when `data` is empty, fetch the released set of the paper that is run
    bands: Annotated[tuple[PositiveInt, ...], BeforeValidator(split_list)] = ()  # red, green and blue, or one for grey
    nodata: float | None = None  # a fill value that the files do not declare


class QueriesConfig(SourceConfig):
    train_examples: PositiveInt = 10305
    val_examples: PositiveInt = 1000
    test_examples: PositiveInt = 1786

    @property
    def split_sizes(self) -> dict[Literal["train", "val", "test"], int]:
        """Of a generated set."""
        return {"train": self.train_examples, "val": self.val_examples, "test": self.test_examples}


class DataConfig(QueriesConfig):
    reasoning_share: Share = 2149 / 10305
    absent_share: float = Field(default=0, ge=0, le=0.5)
    chips: NonNegativeInt = 0
    held_out_chips: NonNegativeInt = 0
    assistant: str = ""  # the annotation steps' model: a Hub name or a folder, or its name at `assistant_url`
    assistant_url: Url = ""
    assistant_steps: str = Field(default="select,propose,reason", pattern=r"^((select|propose|reason)(,|$))+$")
    assistant_image_tokens: PositiveInt = 841
    partial_classes: str = ""
    use_proposals: bool = False


# Base models. A run's identity holds what these come to: the model's content, image budget, frame and prompt.


class CheckpointConfig(Config):
    checkpoint: str


class DemoConfig(CheckpointConfig):
    pretrain_steps: PositiveInt = 1


class CutConfig(CheckpointConfig):
    """Of a backbone that gets location tokens."""

    image_tokens: PositiveInt = 841
    vision_layers: PositiveInt | None = None
    language_layers: PositiveInt | None = None
    tower_steps: PositiveInt = 2000


class ModelConfig(DemoConfig, CutConfig):
    location_tokens: bool = False
    load_in_4bit: bool = False
    box_frame: PositiveInt | None = None
    instruction: str = ""
    max_new_tokens: PositiveInt = 512

    @property
    def made_here(self) -> bool:
        """Whether the base model is a small one that is made on the spot."""
        return self.checkpoint == DEMO or self.checkpoint.startswith(RANDOM)


# What trainers share


class SeedConfig(Config):
    seed: NonNegativeInt = 0


class TrainingConfig(SeedConfig):
    trains: Trains = "language"  # by LoRA, each with those before it; or all the weights themselves
    lora_rank: PositiveInt = 8
    lora_alpha: PositiveFloat = 32
    optimizer: Literal["adamw", "muon"] = "adamw"
    weight_decay: NonNegativeFloat = 0.1

    @model_validator(mode="before")
    @classmethod
    def _slow_down_for_all_weights(cls, values: Any) -> Any:
        """The default learning rates are LoRA's, and ten times what the weights themselves can take."""
        rates = cls.model_fields.keys() & {"sft_learning_rate", "grpo_learning_rate"}
        lower = {name: cls.model_fields[name].default / 10 for name in rates}
        return lower | values if isinstance(values, dict) and values.get("trains") == "all" else values


class SupervisedConfig(TrainingConfig):
    sft_learning_rate: PositiveFloat = 1e-4
    sft_warmup: Share = 0.05
    sft_dropout: Share = 0.05


class TaughtConfig(SupervisedConfig):
    sft_all: bool = False  # train on the examples without reasoning too


class SftConfig(TaughtConfig):
    sft_share: float = Field(default=1, gt=0, le=1)  # of the images that SFT could take. RL takes all
    sft_epochs: PositiveFloat = 3
    sft_batch: PositiveInt = 16
    sft_validations: NonNegativeInt = 6  # with none, the last checkpoint is kept
