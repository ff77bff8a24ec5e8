"""From the params files and the user's values to `Settings`."""

import difflib
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from georeason.settings.combined import Settings
from georeason.settings.configs import DEMO, RANDOM
from georeason.support.errors import InputError, explain
from georeason.support.files import read_json, read_yaml

M = TypeVar("M", bound=BaseModel)
# The rows of the paper's two ablations. Those that are not stages are files in params/ablations.
ABLATION_TABLES = {
    "table3": ("sft", "grpo_only", "ear"),
    "table4": ("no_relation_reward", "no_tag_reward", "ear", "count_missed"),
}
MODELS = ("checkpoint", "verifier", "assistant", "segmenter", "look_encoder")  # each is a folder or a name
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def project_root() -> Path:
    """The folder with params/. JupyterLab, papermill and nbmake each start somewhere else."""
    for folder in (Path.cwd(), *Path.cwd().parents, Path(__file__).parents[3]):
        if (folder / "params" / "backbones").is_dir():
            return folder
    raise InputError(
        f"No params/ folder in or above {Path.cwd()}. Run this in a checkout, or in a folder made by `georeason init`."
    )


def load_settings(profile: str = "smoke", **overrides: Any) -> Settings:
    """The defaults, then params/PROFILE.yaml, then the backbone's file, then `overrides`, then the ablation's file.

    An empty override is no override. Relative paths start at the project's root. An export keeps its box frame
    and its image budget, unless they are overridden.
    """
    root = project_root()
    values = _chosen("profile", profile, "params")
    typed = _known({name: value for name, value in overrides.items() if value != ""}, "")
    backbone = _backbone(str(typed.get("backbone", values.get("backbone"))), root)
    values |= backbone | typed | {"profile": profile, "backbone": backbone["backbone"]}
    if ablation := values.get("ablation"):
        values |= ablation_values(ablation)
    values |= _paths(values, root)
    exported = exported_inputs(str(values.get("checkpoint")))
    values |= {name: exported[name] for name in ("box_frame", "image_tokens") if exported and name not in typed}
    settings = validated(Settings, values)
    settings._typed = typed
    if settings.stand_in and settings.family and "checkpoint" not in typed:
        tiny = {"checkpoint": RANDOM + settings.family, "reported_as": "", "weights_gib": 0, "gpu_gib": 0}
        return settings.model_copy(update=tiny)
    return settings


def validated(
    kind: type[M], values: Mapping[str, Any], place: str = "Bad setting.", see: str = "docs/settings.md"
) -> M:
    """A user's values as a pydantic model, or a refusal that names the bad ones and where to read about them."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{place} {explain(error)}. See {see}.") from None


def refuse_others(names: Iterable[str], allowed: Collection[str], taker: str) -> None:
    """A setting that `taker` would not read is refused, and never ignored."""
    if others := sorted(_known(dict.fromkeys(names), "").keys() - {*allowed}):
        raise InputError(f"{others[0]} is not a setting of {taker}. Choose from: {', '.join(sorted(allowed))}.")


def backbone_names() -> list[str]:
    return sorted(_files("params/backbones"))


def backbone_values(name: str) -> dict[str, Any]:
    """What its file sets. A folder or a Hub name has no file."""
    return _chosen("backbone", name, "params/backbones") if name in backbone_names() else {}


def ablation_values(name: str) -> dict[str, Any]:
    return _chosen("ablation", name, "params/ablations")


def exported_inputs(checkpoint: str) -> dict[str, Any]:
    """How a folder that `georeason export` wrote was trained to be asked. Nothing for any other checkpoint."""
    record = read_json(path) if (path := Path(checkpoint, "run.json")).is_file() else None
    inputs = record.get("inputs", {}) if isinstance(record, dict) else {}
    return inputs if "exported_from" in inputs else {}


def _paths(values: dict[str, Any], root: Path) -> dict[str, Any]:
    """The settings that are paths, in full."""

    def full(name: str) -> Path:
        return (root / Path(str(values[name])).expanduser()).resolve()

    out = Path(str(values.get("out", "outputs"))).expanduser()
    local = [name for name in MODELS if values.get(name, "") not in ("", DEMO) and not values.get(f"{name}_url")]
    paths: dict[str, Any] = {name: str(full(name)) for name in local if full(name).is_dir()}
    paths |= {name: str(full(name)) for name in ("data", "search_prm") if values.get(name)}
    return paths | {"out": Path(os.environ.get("GEOREASON_HOME", root), out)}


def _backbone(name: str, root: Path) -> dict[str, Any]:
    if name.lower() in backbone_names():
        return backbone_values(name.lower()) | {"backbone": name.lower()}
    folder = root / Path(name).expanduser()
    if not folder.is_dir() and not HUB_NAME.fullmatch(name):
        choices = ", ".join(backbone_names())
        raise InputError(f"Unknown backbone {name!r}. Give a Hub name, a model's folder, or one of: {choices}.")
    return {"backbone": folder.resolve().name, "checkpoint": str(folder.resolve()) if folder.is_dir() else name}


def _files(folder: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted((project_root() / folder).glob("*.yaml"))}


def _chosen(kind: str, name: str, folder: str) -> dict[str, Any]:
    """What the params file of this name sets."""
    if name not in (files := _files(folder)):
        raise InputError(f"Unknown {kind} {name!r}. Choose one of: {', '.join(files)}.")
    values = read_yaml(path := files[name])
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold lines of the form 'name: value'.")
    return _known(values, f" in {path}")


def _known(values: dict[str, Any], place: str) -> dict[str, Any]:
    for name in values.keys() - Settings.model_fields.keys():
        close = difflib.get_close_matches(str(name).lower(), Settings.model_fields, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else "docs/settings.md lists them all."
        raise InputError(f"Unknown parameter {name!r}{place}. {hint}")
    return values
