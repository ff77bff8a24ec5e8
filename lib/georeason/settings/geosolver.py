"""The settings of GeoSolver's stages."""

from typing import Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from georeason.settings.configs import Config, LengthConfig, SeedConfig, Share, SourceConfig, SupervisedConfig
from georeason.settings.rl import GroupsConfig, GrpoConfig, SamplingConfig


class ProblemsConfig(SourceConfig):
    solver_scenes: PositiveInt = 18000
    solver_test_scenes: PositiveInt = 200
    solver_chips: NonNegativeInt = 0
    solver_held_out_chips: NonNegativeInt = 0
    solver_train_problems: PositiveInt | None = None  # a seeded subset of the released problems, in place of all
    solver_test_problems: PositiveInt | None = None


class SolverModelConfig(Config):
    solver_instruction: str = ""
    solver_max_tokens: PositiveInt = 512
    solver_lora_rank: PositiveInt | None = None  # in place of lora_rank; alpha keeps its ratio to it


class SolverSftConfig(LengthConfig, SupervisedConfig):
    solver_released: bool = False  # the checkpoint is a trained GeoSolver policy: it gets no SFT and no alignment
    solver_sft_epochs: PositiveFloat = 1
    solver_sft_batch: PositiveInt = 16
    solver_sft_learning_rate: PositiveFloat | None = None  # in place of sft_learning_rate


class TreeConfig(SamplingConfig):
    tree_chains: int = Field(default=6, ge=2)
    tree_forks: PositiveInt = 2
    tree_continuations: PositiveInt = 2
    tree_iterations: PositiveInt = 1


class ProcessConfig(TreeConfig):
    process_trees: PositiveInt | None = None  # images whose problems grow trees, in place of all
    process_injections: PositiveInt = 2
    process_min_std: NonNegativeFloat = 0.1


class PrmConfig(SupervisedConfig):
    prm_epochs: PositiveFloat = 2
    prm_batch: PositiveInt = 16
    prm_tail: PositiveInt | None = None
    prm_learning_rate: PositiveFloat | None = None  # in place of sft_learning_rate


class TreeMethodConfig(TreeConfig):
    drop_threshold: Share = 0.3
    drop_penalty: Share = 0.5


class AlignmentConfig(GrpoConfig, TreeMethodConfig, GroupsConfig):
    solver_steps: PositiveInt = 1000
    solver_prompts: PositiveInt = 4
    solver_learning_rate: PositiveFloat | None = None  # in place of grpo_learning_rate


class SearchConfig(SeedConfig):
    search_budget: int = Field(default=32, ge=1, le=1024)
    search_temperature: PositiveFloat = 0.8
    search_width: PositiveInt = 4
    search_aggregate: Literal["min", "last", "mean", "product"] = "min"
    search_settled: Share = 0.9
    search_prm: str = ""  # a GeoPRM's run folder, in place of this backbone's own


class GeoSolverSettings(
    ProblemsConfig, SolverModelConfig, SolverSftConfig, ProcessConfig, PrmConfig, AlignmentConfig, SearchConfig
):
    """Its own fields choose which stages run."""

    solver_ablations: bool = True
