"""The model that a user names: a run, an export, a checkpoint folder or a Hub name. Finding it needs no torch."""

from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from georeason.data.stretch import Rendering
from georeason.runs.claims import in_use
from georeason.runs.folders import RECORD, Run, model_run
from georeason.settings import Settings, backbone_names, load_settings
from georeason.settings.loading import HUB_NAME, refuse_others, validated
from georeason.support.errors import InputError
from georeason.support.files import digest

if TYPE_CHECKING:
    from georeason.engine.policy import Policy

# The settings that decide a checkpoint's answers. A run has stored its own.
READING = ("image_tokens", "box_frame", "max_new_tokens", "instruction", "load_in_4bit", "token_budget")


@dataclass(frozen=True)
class Model:
    source: Run | Settings  # a checkpoint has the settings that its baseline run would have

    @property
    def run(self) -> Run | None:
        return self.source if isinstance(self.source, Run) else None

    @cached_property
    def description(self) -> dict[str, Any]:
        """As a run's record holds it."""
        if isinstance(self.source, Run):
            return self.source.record["inputs"]
        from georeason.pipeline.models import describe_model

        return describe_model(self.source, None)

    @property
    def key(self) -> str:
        return self.run.key if self.run else digest(self.description)

    @property
    def rendering(self) -> Rendering:
        """The bands, nodata and stretch of the rasters that it was trained on."""
        return self.description.get("rendering", {}) if self.run else {}

    @property
    def folders(self) -> list[Path]:
        """Where it is read from, if that is a user's folder."""
        if isinstance(self.source, Run):
            return [self.source.folder, *filter(None, [self.source.base_folder])]
        return [Path(self.source.checkpoint)]

    def in_use(self, *files: Path) -> AbstractContextManager[None]:
        """Keep stages from moving this run while it is asked, or the data stage that holds one of these files."""
        runs = map(Run, dict.fromkeys([*self.folders, *(file.resolve().parent for file in files)]))
        return in_use(run.folder for run in runs if run.finished and run.begun and "settings" in run.record)

    def load(self) -> "Policy":
        from georeason.pipeline.models import load_policy, open_policy

        if isinstance(self.source, Run):
            policy = load_policy(self.source.folder)
            # The same batches as the run's own, since bfloat16 rounds differently in others.
            policy.token_budget = self.source.record.get("settings", {}).get("token_budget", policy.token_budget)
        else:
            policy = open_policy(self.description, Path(), self.source.token_budget)
            policy.vision.folder = None
        return policy


def find_model(name: "Model | Run | Path | str", **settings: object) -> Model:
    """`settings` are some of `READING`, for a checkpoint or a Hub name."""
    if isinstance(name, Model):
        return name
    if not isinstance(name, str | PathLike):
        raise InputError(f"A {type(name).__name__} cannot serve as a model. Give the run, folder or Hub name itself.")
    folder = Path(name).expanduser()
    refuse_others(settings, READING, "a model")
    known: dict[str, object]
    if not folder.exists():
        if not HUB_NAME.fullmatch(folder.as_posix()) or folder.parent.is_dir():
            raise InputError(f"{name} does not exist. Give a run, an export, a checkpoint's folder or a Hub name.")
        known = _settings_of_backbone(folder.as_posix()) | {"checkpoint": folder.as_posix()}
    elif (folder / "config.json").is_file() and not _is_export(folder):
        known = _settings_of_made_model(folder) | {"checkpoint": str(folder.resolve())}
    elif settings:
        raise InputError(f"{name} is asked as it was trained, with its own {min(settings)}. Leave that out.")
    else:
        return Model(model_run(folder))
    return Model(validated(Settings, {"profile": "", "out": ".", "backbone": folder.name} | known | settings))


def _is_export(folder: Path) -> bool:
    return (folder / RECORD).exists() and "instruction" in Run(folder).record["inputs"]


def _settings_of_backbone(hub_name: str) -> dict[str, object]:
    """Those in params/backbones, where a project has a file for this model."""
    with suppress(InputError):  # outside a project
        for settings in (load_settings("paper", backbone=name) for name in backbone_names()):
            if settings.checkpoint.lower() == hub_name.lower():
                return settings.model_dump(include=set(READING), exclude_unset=True)
    return {}


def _settings_of_made_model(folder: Path) -> dict[str, object]:
    """A base model in OUT/PROFILE/models has location tokens, and a record of the settings that it was made with."""
    if not (folder / RECORD).exists():
        return {}
    from georeason.demo.locations import FRAME

    made_with = Run(folder).record["settings"]
    if made_with["location_tokens"]:
        raise InputError(f"{folder} has location tokens that only its runs have learnt. Give one of those runs.")
    return {name: made_with[name] for name in READING if name in made_with} | {"box_frame": FRAME.extent}
