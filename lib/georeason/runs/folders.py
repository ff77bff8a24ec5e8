"""A run: one stage's folder, and the record of all that it was made from."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from georeason.data.examples import Prediction, read_predictions
from georeason.settings import Settings
from georeason.support.errors import InputError
from georeason.support.files import digest, file_digest, read_json, read_versioned

FORMAT = 1
RECORD, FINISHED, CALIBRATION = "run.json", "finished", "calibration.json"
SUPERSEDED, MADE_MODELS = "superseded", "models"


@dataclass(frozen=True)
class Run:
    folder: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "folder", Path(self.folder))

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def name(self) -> str:
        """BACKBONE/STAGE."""
        return "/".join(self.folder.parts[-2:])

    @property
    def begun(self) -> bool:
        return (self.folder / RECORD).is_file()

    @property
    def finished(self) -> bool:
        return (self.folder / FINISHED).exists()

    @property
    def record(self) -> dict[str, Any]:
        if not self.begun:
            raise InputError(
                f"{self.folder} is not a run: it has no {RECORD}. Give a folder such as runs/BACKBONE/ear."
            )
        return read_versioned(self.folder / RECORD, FORMAT)

    @property
    def inputs(self) -> dict[str, Any]:
        """What it is compared by. A run of version 0.4 that the user has kept has them in today's form too."""
        record = self.record
        return record.get("kept_as", record["inputs"])

    @property
    def code(self) -> dict[str, str] | None:
        """A digest of each function and class that decided its result. Version 0.4 recorded none."""
        return self.record.get("code")

    @property
    def key(self) -> str:
        """Stands for all that this run was made from, and for the weights that it trained. Keeping leaves it alone."""
        record = self.record
        if "key" not in record:  # an export, or a run of version 0.4
            return digest(record["inputs"])
        trained = sorted(
            path for part in (self.adapter, self.weights, self.folder) for path in part.glob("*.safetensors")
        )
        return digest(record["key"], list(map(file_digest, trained)))

    @property
    def profile_folder(self) -> Path:
        return next((parent.parent for parent in self.folder.parents if parent.name == "runs"), self.folder.parent)

    @property
    def base_folder(self) -> Path | None:
        """Where its base model should be. None for a Hub model."""
        record = self.record
        checkpoint = record["inputs"]["checkpoint"]
        if self.weights.is_dir():
            return self.weights
        if checkpoint == ".":  # an export
            return self.folder
        if not checkpoint.startswith(f"{MADE_MODELS}/"):
            return Path(checkpoint) if record["inputs"].get("weights") or Path(checkpoint).is_absolute() else None
        trained_in = Path(record["settings"]["out"], record["settings"]["profile"])  # for a run that was copied out
        places = self.profile_folder / checkpoint, trained_in / checkpoint
        return next((place for place in places if place.is_dir()), places[0])

    @property
    def adapter(self) -> Path:
        return self.folder / "adapter"

    @property
    def weights(self) -> Path:
        """A whole checkpoint, in place of an adapter, if it trained all weights."""
        return self.folder / "weights"

    @property
    def trains(self) -> str:
        return self.inputs.get("trains", "language")

    @property
    def lora(self) -> dict[str, float]:
        """The shape of its adapter, as settings. Empty if it has none."""
        stored = read_json(path) if (path := self.adapter / "adapter_config.json").exists() else None
        return {"lora_rank": stored["r"], "lora_alpha": stored["lora_alpha"]} if stored else {}

    @property
    def log(self) -> list[dict[str, float]]:
        """Empty if it has not trained."""
        return read_json(path) if (path := self.folder / "log.json").exists() else []

    def predictions(self, name: str = "predictions") -> list[Prediction]:
        return read_predictions(self.folder / f"{name}.jsonl")

    def superseded(self) -> list["Run"]:
        """The earlier runs of this folder."""
        pattern = re.compile(re.escape(self.folder.name) + r"-[0-9a-f]{12}(\.\d+)?")
        folders = sorted((self.folder.parent / SUPERSEDED).glob("*/"))
        return [run for run in map(Run, folders) if pattern.fullmatch(run.folder.name) and run.begun]


def differing(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """The names whose values differ, or that one of the two lacks."""
    return sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name))


def differing_inputs(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """A run from before a setting existed has that setting's default."""
    return differing(default_settings() | {**ours}, default_settings() | {**theirs})


@cache
def default_settings() -> dict[str, Any]:
    return Settings.model_construct().model_dump(mode="json")


def model_run(folder: Run | Path | str) -> Run:
    """A finished run that has a model, or an exported one."""
    run = Run(Path(folder).expanduser().resolve())
    if not {"checkpoint", "instruction"} <= run.record.get("inputs", {}).keys():
        raise InputError(f"{run.folder} is a stage that holds no model. Give a folder such as runs/BACKBONE/ear.")
    if not run.finished:
        raise InputError(f"{run.folder} has not finished. Run its stage again: it resumes.")
    return run


def comes_after(notebook: str, *folders: Path) -> None:
    """Say which notebook these stages belong to, if one of them has not finished."""
    if not all(Run(folder).finished for folder in folders):
        print(f"Run notebook {notebook} first, to see its steps. It has not finished, so its stages now run here.")


def run_folder(settings: Settings, name: str) -> Path:
    """OUT/PROFILE/runs/BACKBONE/STAGE."""
    return backbone_folder(settings) / run_name(settings, name)


def run_name(settings: Settings, name: str) -> str:
    """With the ablation, variant and seed, where set. All seeds share the stages that train nothing."""
    shared = name in ("baseline", "check", "start", "rewards", "process")
    seed = f"seed{settings.seed}" if settings.seed and not shared else ""
    ablation = settings.ablation if name.startswith(("ear", "round")) else ""
    return "-".join(filter(None, [name, ablation, settings.variant, seed]))


def backbone_folder(settings: Settings) -> Path:
    """Of two checkpoints with one name, such as a/final and b/final, the first has `final` and the next `b-final`."""
    runs, parts = settings.folder / "runs", Path(settings.checkpoint).parts
    if settings.made_here or parts[-1:] != (settings.backbone,):  # it has its name from a params file
        return runs / settings.backbone
    names = ["-".join(parts[first:]) for first in reversed(range(len(parts))) if parts[first] != "/"]
    folders = [runs / name for name in (*names, f"{settings.backbone}-{digest(parts)[:8]}")]
    owners = {folder: _checkpoints(folder) for folder in folders}
    ours = [folder for folder in folders if settings.checkpoint in owners[folder]]
    return (ours or [folder for folder in folders if not owners[folder]] or folders[-1:])[0]


def _checkpoints(backbone: Path) -> set[str]:
    records = (Run(path.parent).record for path in backbone.glob(f"*/{RECORD}"))
    return {record["settings"]["checkpoint"] for record in records if "settings" in record}  # an export has none
