"""A later notebook goes on from the runs of the earlier ones, with the settings that the user gave those."""

from collections.abc import Iterable
from typing import Any

from georeason.runs.folders import Run, run_folder
from georeason.settings import Settings, configs, geosolver, load_settings

LIMITS = {"sft_max_length", "grpo_max_length", "token_budget"}  # what one stage needed of these, the next will
CONFIGS: dict[str, tuple[type[configs.Config], ...]] = {
    "data": (configs.DataConfig,),
    "sft": (configs.ModelConfig, configs.SftConfig),
    "solver_sft": (
        geosolver.ProblemsConfig,
        configs.ModelConfig,
        geosolver.SolverModelConfig,
        geosolver.SolverSftConfig,
    ),
    "process": (geosolver.ProcessConfig,),
    "prm": (geosolver.PrmConfig,),
    "look": (geosolver.LookConfig,),
    "tree_grpo": (geosolver.AlignmentConfig,),
}


def going_on_from(settings: Settings, *stages: str) -> Settings:
    """Add what the user set for these stages' runs. What they set now comes first, and then the earlier stage."""
    taken, decided = dict[str, Any](), {"seed", *settings.typed}
    for stage in stages:
        if run := next((run for run in _runs(settings, stage) if run.begun), None):
            names = {name for config in CONFIGS[stage] for name in config.model_fields}
            names = (names if stage == "data" else names | LIMITS) - decided
            record, now = run.record, settings.model_dump(mode="json")
            given = record.get("typed", record["settings"])  # version 0.4 did not note which were the user's
            values = {name: given[name] for name in sorted(names & given.keys())}
            if changed := [f"{name}={values[name]}" for name in values if record["settings"][name] != now[name]]:
                print(f"Going on from {run.folder}, with its {', '.join(changed)}.")
            taken |= {name: value for name, value in values.items() if "typed" in record or value != now[name]}
            decided |= names
    return load_settings(settings.profile, **taken | settings.typed) if taken else settings


def _runs(settings: Settings, stage: str) -> Iterable[Run]:
    """A new seed or variant starts as the standard run did."""
    if stage == "data":
        return [Run(settings.folder / stage)]
    standard = settings.model_copy(update={"seed": 0, "variant": ""})
    return [Run(run_folder(settings, stage)), Run(run_folder(standard, stage))]
