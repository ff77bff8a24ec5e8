"""Which finished runs belong in one table."""

from pathlib import Path

from georeason.errors import InputError
from georeason.pipeline.data import Data, prepare_data
from georeason.pipeline.ear import STAGES
from georeason.pipeline.runs import Run, run_folder
from georeason.settings import ABLATION_TABLES, Settings

ABLATIONS = [name for rows in ABLATION_TABLES.values() for name in rows if name not in STAGES]
Results = dict[str, dict[str, Run]]  # by backbone, then by stage or ablation


def ear_results(settings: Settings) -> tuple[Data | None, Results]:
    """No data and no results if only other methods have run."""
    finished = [run.name for run in settings.folder.glob("runs/*/*/") if Run(run).finished]
    if not finished:
        raise InputError(f"{settings.folder} has no finished run. Run notebooks 02 and 03 first, or 04, or 05.")
    if not any(name.startswith("baseline") for name in finished) and any(map(_is_other, map(Path, finished))):
        return None, {}
    return (data := prepare_data(settings)), finished_runs(settings, data)


def finished_runs(settings: Settings, data: Data) -> Results:
    """Every backbone's finished runs for this seed and variant, on this very data. A backbone may have none."""
    folders = sorted((settings.folder / "runs").glob("*/"))
    # One that has only run other methods is not a missing row of EAR's tables.
    backbones = [
        folder.name for folder in folders if any(folder.glob("baseline*")) or not any(map(_is_other, folder.iterdir()))
    ]
    results = {name: _runs(settings.model_copy(update={"backbone": name}), data) for name in backbones}
    if not any(results.values()):
        raise InputError(
            f"{settings.folder} has no finished run for this data and seed. Run notebooks 02 and 03 first."
        )
    return results


def across_seeds(settings: Settings, data: Data, results: Results) -> dict[str, dict[str, list[Run]]]:
    """Each trained run of `results`, with those that differ from it in the seed alone."""
    merged: dict[str, dict[str, list[Run]]] = {}
    for backbone, runs in results.items():
        folders = (settings.folder / "runs" / backbone).glob("sft*/")
        seeds = sorted({run.record["inputs"]["seed"] for run in map(Run, folders) if run.finished})
        for seed in seeds:
            others = _runs(settings.model_copy(update={"backbone": backbone, "seed": seed}), data)
            if "sft" in runs and "sft" in others and alike(runs["sft"], others["sft"], "seed"):
                for name in runs:
                    if name != "baseline" and name in others and alike(runs[name], others[name], "seed", "sft"):
                        merged.setdefault(backbone, {}).setdefault(name, []).append(others[name])
    return merged


def _is_other(run: Path) -> bool:
    return run.name.startswith(("start", "solver_sft"))


def _runs(settings: Settings, data: Data) -> dict[str, Run]:
    folders = {name: run_folder(settings.model_copy(update={"ablation": ""}), name) for name in STAGES}
    folders |= {name: run_folder(settings.model_copy(update={"ablation": name}), "ear") for name in ABLATIONS}
    runs = {name: run for name, folder in folders.items() if (run := Run(folder)).finished}
    runs = {name: run for name, run in runs.items() if run.record["inputs"]["data"] == data.fingerprint}
    # A run that continued a replaced SFT run is stale, and so is an ablation of other GRPO settings.
    current = runs["sft"].key if "sft" in runs else None
    runs = {name: run for name, run in runs.items() if run.record["inputs"].get("sft", current) == current}
    ablated = "reward_", "lora_", "cold_start", "sft"
    return {
        name: run
        for name, run in runs.items()
        if name in STAGES or "ear" not in runs or alike(run, runs["ear"], *ablated)
    }


def alike(a: Run, b: Run, *free: str) -> bool:
    """Whether two runs' inputs are equal but for these. A name that ends in an underscore is a prefix."""
    prefixes = tuple(name for name in free if name.endswith("_"))
    ours, theirs = a.record["inputs"], b.record["inputs"]
    return all(ours.get(k) == theirs.get(k) for k in {*ours, *theirs} if k not in free and not k.startswith(prefixes))
