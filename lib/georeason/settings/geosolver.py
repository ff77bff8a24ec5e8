"""The settings of GeoSolver's stages."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from georeason.settings.configs import (
    Config,
    LengthConfig,
    SeedConfig,
    Share,
    SourceConfig,
    SupervisedConfig,
    split_list,
)
from georeason.settings.rl import GroupsConfig, GrpoConfig, SamplingConfig

DROP_THRESHOLD, DROP_PENALTY = 0.3, 0.5  # rho and gamma
Aggregate = Literal["min", "last", "mean", "product"]
RULES_FILE = "search.json"  # in a run's folder: how each rule of search did on validation data
TaskName = Literal["grounding", "detection", "counting", "classification", "vqa", "captioning"]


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
    solver_reasoning_share: float = Field(default=1, gt=0, le=1)  # of the training images, whose traces SFT teaches
    solver_sft_epochs: PositiveFloat = 1
    solver_sft_validations: NonNegativeInt = 0  # with none, the last checkpoint is kept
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
    prm_soft: bool = False  # each step learns a value from 0 to 1, in place of each token's right or wrong
    prm_ranking: NonNegativeFloat = 0  # the weight of the loss that orders a problem's samples by their outcomes
    prm_tail: PositiveInt | None = None
    prm_learning_rate: PositiveFloat | None = None  # in place of sft_learning_rate


class LookConfig(Config):
    look_encoder: str = ""  # a vision transformer's Hub name or folder, in place of the backbone's own tower
    look_layers: PositiveInt | None = None
    look_side: int = Field(default=112, ge=32, le=1024)
    look_problems: PositiveInt = 2000
    look_samples: PositiveInt = 4
    look_jitters: NonNegativeInt = 1
    look_steps: PositiveInt = 3000


class TreeMethodConfig(TreeConfig):
    drop_threshold: Share = DROP_THRESHOLD
    drop_penalty: Share = DROP_PENALTY


class AlignmentConfig(GrpoConfig, TreeMethodConfig, GroupsConfig):
    solver_steps: PositiveInt = 1000
    solver_prompts: PositiveInt = 4
    solver_learning_rate: PositiveFloat | None = None  # in place of grpo_learning_rate


class AnswersConfig(SeedConfig):
    """How a search draws and scores its traces."""

    search_budget: int = Field(default=32, ge=1, le=1024)
    search_temperature: PositiveFloat = 0.8
    search_aggregate: Aggregate = "min"
    search_likelihood: NonNegativeFloat = 0  # the power of the policy's own probability in a trace's score
    search_tasks: Annotated[tuple[TaskName, ...], BeforeValidator(split_list)] = ()  # in place of all
    search_prm: str = ""  # a GeoPRM's run folder, in place of this backbone's own


class BeamConfig(AnswersConfig):
    search_width: PositiveInt = 4


class SearchConfig(BeamConfig):
    search_settled: Share = 0.9
    search_small_beams: bool = True  # beam search runs at the smaller budgets too


class LookSearchConfig(BeamConfig):
    look_least_gain: NonNegativeFloat = 0.1


class RulesConfig(AnswersConfig):
    search_val_images: PositiveInt = 200


class GeoSolverSettings(
    ProblemsConfig,
    SolverModelConfig,
    SolverSftConfig,
    ProcessConfig,
    PrmConfig,
    LookConfig,
    AlignmentConfig,
    SearchConfig,
    LookSearchConfig,
    RulesConfig,
):
    """Its own fields choose which stages run."""

    solver_ablations: bool = True
    solver_look: bool = True  # train a second look, and search with it too
    solver_verifier: Literal["geoprm", "second_look"] = "geoprm"  # of the process reward
