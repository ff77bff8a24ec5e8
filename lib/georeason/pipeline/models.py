"""From settings, or from a stored run, to a policy."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from accelerate.utils.memory import clear_device_cache

from georeason.backbones import PROMPT_VERSION, Frame, load_backbone
from georeason.data.answers import INSTRUCTION
from georeason.demo.locations import FRAME
from georeason.demo.pointing import POOL, STOCK_POOL
from georeason.engine.policy import Policy
from georeason.geosolver.prm import GeoPRM, stored_head
from georeason.geosolver.solver import Solver
from georeason.pipeline.made_models import made_model
from georeason.runs.content import check_same_base, folder_content, model_content
from georeason.runs.folders import Run, model_run
from georeason.runs.reach import reach
from georeason.runs.splits import Data
from georeason.settings import Settings
from georeason.settings.loading import exported_inputs
from georeason.support.devices import default_device
from georeason.support.errors import InputError
from georeason.train.adapters import load_adapter

# Of a run's inputs, how its model is asked.
ASKING = ("image_tokens", "box_frame", "max_new_tokens", "instruction", "query_prefix", "stepwise", "prompt_version")
_opened = WeakSet[torch.nn.Module]()  # the models that are still in memory


def describe_model(settings: Settings, data: Data | None, words: bool = False) -> dict[str, Any]:
    """All that decides how the base model reads an example. A run stores it, and its policy is opened from that.

    `data` teaches a tower to point. `words` adds GeoSolver's words to a model that is made on the spot,
    and so does an example without a target.
    """
    exported = exported_inputs(settings.checkpoint)
    model = {
        "checkpoint": settings.checkpoint,
        "image_tokens": settings.image_tokens,
        "box_frame": settings.box_frame,
        "max_new_tokens": settings.max_new_tokens,
        "instruction": settings.instruction or INSTRUCTION,
        "prompt_version": exported.get("prompt_version", 1) if exported else PROMPT_VERSION,
    }
    model |= {"load_in_4bit": True} if settings.load_in_4bit else {}
    if not settings.made_here and not settings.location_tokens:
        return model | model_content(settings.checkpoint)
    if settings.box_frame not in (None, FRAME.extent):
        raise InputError(f"{settings.backbone} has location tokens, which run {FRAME}. Leave box_frame unset.")
    absent = data and not settings.location_tokens and any(e.has_no_target for e in data.train)
    seen: dict[Path, torch.Tensor] = {}
    folder = made_model(settings, data, words or bool(absent), seen)
    model |= {"checkpoint": folder.relative_to(settings.folder).as_posix(), "box_frame": FRAME.extent}
    if settings.location_tokens and settings.vision_layers:  # the same pixels, as finer tokens
        model["image_tokens"] = settings.image_tokens * (STOCK_POOL // POOL) ** 2
    if seen and default_device() == "cpu":  # a GPU's tower is in bf16, and quick
        vision = open_policy(model, settings.folder).vision
        for path, features in seen.items():
            vision.store(path, features)
    return model | folder_content(folder)


def continuing(run: Run, model: Mapping[str, Any]) -> dict[str, Any]:
    """The model for a stage that goes on from this run. One of version 0.4 has learnt an earlier prompt."""
    return {**model, "prompt_version": run.record["inputs"].get("prompt_version", 1)}


def open_policy(model: Mapping[str, Any], profile_folder: Path, token_budget: int = 4096) -> Policy:
    if _opened or torch.cuda.is_available():
        clear_device_cache(garbage_collection=True)  # the last stage's trainer holds its model in a cycle
    local = profile_folder / model["checkpoint"]
    backbone = load_backbone(
        str(local) if local.is_dir() and not model.get("revision") else model["checkpoint"],
        model["image_tokens"],
        Frame(model["box_frame"]) if model["box_frame"] else None,
        model.get("revision"),
        model.get("prompt_version", 1),
        model.get("load_in_4bit", False),
    )
    _opened.add(backbone.model)
    cache, prefix = profile_folder / "cache", model.get("query_prefix", "")
    kind = Solver if model.get("stepwise") else Policy
    policy = kind(backbone, model["max_new_tokens"], model["instruction"], token_budget, cache, prefix)
    policy.description = model
    policy.vision.depend_on(reach([policy.vision, backbone]).code)
    return policy


def describe_run(run: Run) -> dict[str, Any]:
    """Its base model and prompt, as `describe_model` gives them, from any folder."""
    inputs = {"prompt_version": 1} | run.record["inputs"]
    model = {name: inputs[name] for name in (*ASKING, "checkpoint", "load_in_4bit") if name in inputs}
    if not (base := run.base_folder):
        return model | {"weights": [], "revision": run.inputs.get("revision")}
    if not base.is_dir():
        raise InputError(
            f"{run.folder} holds an adapter alone, and its base model {base} is missing. Put that folder there, or "
            "share a run with `georeason export`, which writes a whole model."
        )
    model |= folder_content(base) | {"checkpoint": str(base.resolve())}
    if base not in (run.folder, run.weights):
        check_same_base(run, model)
    return model


def load_policy(folder: Run | Path | str) -> Policy:
    """A run's model, with the base weights, adapter, image budget, prompt and box frame that it was trained with."""
    run = model_run(folder)
    policy = open_policy(describe_run(run), run.profile_folder)
    in_profile = run.folder.is_relative_to(run.profile_folder / "runs")
    if not (in_profile and run.record.get("settings", {}).get("profile")):
        policy.vision.folder = None  # an export or a copy: write nothing beside it
    if run.adapter.exists():
        load_adapter(policy.backbone, run.adapter).eval()
    return policy


def load_prm(run: Run) -> GeoPRM:
    """With base weights of its own, so that it can guide any generator."""
    solver = load_policy(run)
    head = stored_head(solver.backbone, run)
    assert isinstance(solver, Solver)
    return GeoPRM(solver, head)
