"""From settings, or from a stored run, to a policy."""

import shutil
from pathlib import Path
from typing import Any

from georeason.backbones import Frame, load_backbone
from georeason.demo.model import newborn, untrained
from georeason.demo.pretrain import Pretrainer
from georeason.errors import InputError
from georeason.files import digest, file_digest
from georeason.pipeline.runs import Run, stage
from georeason.policy import INSTRUCTION, Policy
from georeason.settings import Settings
from georeason.train.lora import load_adapter

DEMO, RANDOM = "demo", "random:"  # checkpoints that are made on the spot


def describe_model(settings: Settings) -> dict[str, Any]:
    """All that decides how the base model reads an example. A run stores it, and loading a run uses it."""
    checkpoint = Path(settings.checkpoint)
    if settings.checkpoint == DEMO or settings.checkpoint.startswith(RANDOM):
        checkpoint = _make_model(settings)
    files = sorted(path for path in checkpoint.glob("*") if path.suffix in (".safetensors", ".bin"))
    made_here = checkpoint.is_relative_to(settings.folder / "models")
    return settings.named("image_tokens", "box_frame", "max_new_tokens") | {
        "checkpoint": str(checkpoint.relative_to(settings.folder) if made_here else checkpoint),
        "weights": digest([file_digest(path) for path in files]) if files else None,
        "instruction": settings.instruction or INSTRUCTION,
    }


def open_policy(model: dict[str, Any], profile_folder: Path, token_budget: int = 4096) -> Policy:
    local = profile_folder / model["checkpoint"]
    frame = Frame(model["box_frame"]) if model["box_frame"] else None
    backbone = load_backbone(str(local) if local.is_dir() else model["checkpoint"], model["image_tokens"], frame)
    return Policy(backbone, model["max_new_tokens"], model["instruction"], token_budget, profile_folder / "cache")


def load_policy(folder: Path | str) -> Policy:
    """A run's model, with the adapter, image budget, prompt and box frame that it was trained with."""
    run = Run(Path(folder).resolve())
    inputs = run.record["inputs"]
    if not run.finished:
        raise InputError(f"{run.folder} has not finished. Run its stage again: it resumes.")
    profile_folder = next((p.parent for p in run.folder.parents if p.name == "runs"), run.folder.parent)
    policy = open_policy(inputs, profile_folder)
    if run.adapter.exists():
        load_adapter(policy.backbone, run.adapter).eval()
    return policy


def _make_model(settings: Settings) -> Path:
    demo = settings.checkpoint == DEMO
    inputs = settings.named("checkpoint", *["pretrain_steps"] * demo)
    name = f"demo-{settings.pretrain_steps}" if demo else settings.checkpoint.replace(":", "-")
    folder = settings.folder / "models" / name
    if not Run(folder).finished:
        with stage(folder, inputs, settings):
            backbone = newborn() if demo else untrained(settings.checkpoint.removeprefix(RANDOM))
            if demo:
                Pretrainer(backbone, settings.pretrain_steps, folder / "checkpoints").fit()
            backbone.model.save_pretrained(folder)
            backbone.processor.save_pretrained(folder)
        shutil.rmtree(folder / "checkpoints", ignore_errors=True)
    return folder
