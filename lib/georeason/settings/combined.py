"""`Settings`: every configuration in one flat value, as users type it."""

from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PrivateAttr,
)

from georeason.settings.configs import DataConfig, Machine, ModelConfig, SftConfig, TaughtConfig, split_list
from georeason.settings.geosolver import (
    GeoSolverSettings,
)
from georeason.settings.remotezero import RemoteZeroSettings
from georeason.settings.rl import EarConfig, GroupsConfig, GrpoConfig


class CheckConfig(Machine, ModelConfig, TaughtConfig, GrpoConfig, GroupsConfig):
    """`make check` tries the machine too."""


class Settings(CheckConfig, DataConfig, SftConfig, EarConfig, RemoteZeroSettings, GeoSolverSettings):
    """Its own fields choose other settings, which stages run, and their folders."""

    backbone: str
    family: str = ""
    stand_in: bool = False  # a tiny random model of the family replaces the checkpoint
    reported_as: str = ""
    weights_gib: NonNegativeFloat = 0
    gpu_gib: NonNegativeFloat = 0
    check_first: bool = False
    taught_epochs: PositiveFloat | None = None  # in place of sft_epochs, for the SFT run that other papers start from
    variant: str = Field(default="", pattern=r"^[\w.-]*$")  # names a run's folder, to keep it beside the standard one
    ablation: str = ""  # a file in params/ablations; it changes GRPO only, and shares the baseline and SFT
    keep_stale: Annotated[
        tuple[str, ...], BeforeValidator(split_list)
    ] = ()  # stages to keep though the code has changed
    redo_stale: Annotated[tuple[str, ...], BeforeValidator(split_list)] = ()  # and those to do again

    _typed: dict[str, Any] = PrivateAttr({})

    @property
    def typed(self) -> dict[str, Any]:
        """The values that the user gave, and no params file."""
        return dict(self._typed)
