"""Base models that are made on the spot: the demo's, random ones, and those that get location tokens."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from georeason.backbones import load_backbone
from georeason.data.answers import INSTRUCTION
from georeason.demo.locations import FRAME, add_location_tokens
from georeason.demo.model import SHARPNESS, newborn, task_words, untrained, with_task_words
from georeason.demo.pointing import cut_language_model, train_tower
from georeason.demo.pretrain import Pretrainer
from georeason.demo.vocabulary import cut_vocabulary
from georeason.geosolver.tasks.posing import SCENES
from georeason.runs.claims import wants_redo
from georeason.runs.content import model_content
from georeason.runs.folders import MADE_MODELS, RECORD, Run
from georeason.runs.splits import Data
from georeason.runs.stages import Stage
from georeason.settings import DEMO, RANDOM, Settings
from georeason.settings.configs import CheckpointConfig, CutConfig, DemoConfig, Machine
from georeason.support import distributed
from georeason.support.files import digest

DEMO_IMAGE_TOKENS = 64  # while words are added; whoever loads the result sets a budget anew


def made_model(
    settings: Settings, data: Data | None, words: bool = False, seen: dict[Path, Tensor] | None = None
) -> Path:
    """Its folder is named by its identity, and is never moved, so it stays for every run that was trained on it.

    If a tower is trained now, `seen` gets its features for the images that it has learnt from.
    """
    stage = _stage(settings, data, words, {} if seen is None else seen)
    identity = stage.identity
    folders = sorted(stage.folder.parent.glob("*/"))
    alike = [
        run
        for run in map(Run, folders)
        if run.begun
        and run.folder.name.rpartition("-")[0] == settings.backbone
        and all((name in run.inputs) == (name in identity.inputs) for name in ("words", "data"))
        and not identity.other_inputs(run, settings)
    ]
    found = next(filter(identity.is_that_of, alike), None)
    if found and found.finished:
        return found.folder
    if not found and alike and not wants_redo(alike[0].folder, settings):
        found = max(alike, key=lambda run: (run.folder / RECORD).stat().st_mtime)
    new = stage.folder.with_name(f"{settings.backbone}-{digest(identity.inputs, identity.code)[:8]}")
    return replace(stage, folder=found.folder if found else new).run(settings).folder


def _stage(settings: Settings, data: Data | None, words: bool, seen: dict[Path, Tensor]) -> Stage[Any]:
    folder = settings.folder / MADE_MODELS / settings.backbone
    added = {"words": digest(task_words(), SHARPNESS)} if words else {}
    if settings.checkpoint.startswith(RANDOM):
        return Stage(folder, CheckpointConfig.of(settings), partial(_randomise, words), added)
    if settings.checkpoint == DEMO and not words:
        return Stage(folder, DemoConfig.of(settings), _pretrain)
    if settings.checkpoint == DEMO:
        base = Run(made_model(settings, None))
        return Stage(folder, DemoConfig.of(settings), partial(_add_words, base), added, after={"base": base})
    content, taught = model_content(settings.checkpoint), data if settings.vision_layers else None
    work = partial(_add_locations, content.get("revision"), taught, seen)
    return Stage(folder, CutConfig.of(settings), work, content, taught)


def _randomise(words: bool, run: Run, config: CheckpointConfig, _: Machine) -> None:
    family = config.checkpoint.removeprefix(RANDOM)
    distributed.on_main_process(lambda: untrained(family, task_words() if words else ()).save(run.folder))


def _pretrain(run: Run, config: DemoConfig, _: Machine) -> None:
    Pretrainer(backbone := newborn(), config.pretrain_steps, run.folder / "checkpoints").fit()
    distributed.on_main_process(lambda: backbone.save(run.folder))


def _add_words(base: Run, run: Run, *_: Any) -> None:
    load = partial(load_backbone, str(base.folder), DEMO_IMAGE_TOKENS, FRAME)
    distributed.on_main_process(lambda: with_task_words(load()).save(run.folder))


def _add_locations(
    revision: str | None, data: Data | None, seen: dict[Path, Tensor], run: Run, config: CutConfig, _: Machine
) -> None:
    def make() -> None:
        backbone = load_backbone(config.checkpoint, config.image_tokens, None, revision)
        codes = add_location_tokens(backbone.model.cpu().float(), backbone.tokenizer)
        if config.vision_layers or config.language_layers:
            cut_language_model(backbone, config.checkpoint, config.language_layers)
        if data and config.vision_layers:
            seen.update(train_tower(backbone, data.train, codes, config.vision_layers, config.tower_steps))
            asked = [backbone.prompt(INSTRUCTION, ""), *task_words(), *SCENES.values()]
            cut_vocabulary(backbone, [*asked, *(f"{e.query} {e.think or ''}" for e in data.train)])
        backbone.save(run.folder)

    distributed.on_main_process(make)
