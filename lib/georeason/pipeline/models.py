"""From settings, or from a stored run, to a policy."""

from pathlib import Path
from typing import Any

from georeason import team
from georeason.answers import INSTRUCTION
from georeason.backbones import Backbone, Frame, load_backbone
from georeason.backbones.locations import FRAME, add_location_tokens
from georeason.backbones.smolvlm import SmolVLM
from georeason.demo.model import newborn, untrained
from georeason.demo.pretrain import Pretrainer
from georeason.demo.task_words import SHARPNESS, task_words, with_task_words
from georeason.errors import InputError
from georeason.files import digest, file_digest
from georeason.pipeline.data import Data
from georeason.pipeline.runs import Run, model_run, stage
from georeason.policy import Policy
from georeason.settings import DEMO, RANDOM, Settings
from georeason.solver import Solver
from georeason.train.lora import load_adapter
from georeason.train.pointing import OWN_POOL, POOL, teach_tower


def describe_model(settings: Settings, data: Data | None, words: bool = False) -> dict[str, Any]:
    """All that decides how the base model reads an example. A run stores it, and loading a run uses it.

    `data` teaches a tower to point. `words` adds GeoSolver's words to a model that is made on the spot,
    and so does an example without a target.
    """
    model = settings.named("checkpoint", "image_tokens", "box_frame", "max_new_tokens")
    folder = Path(settings.checkpoint)
    if settings.made_here or settings.location_tokens:
        if settings.box_frame not in (None, FRAME.extent):
            raise InputError(f"{settings.backbone} has location tokens, which run {FRAME}. Leave box_frame unset.")
        absent = data and not settings.location_tokens and any(e.has_no_target for e in data.train)
        folder = _made_model(settings, data, words or bool(absent))
        model |= {"checkpoint": str(folder.relative_to(settings.folder)), "box_frame": FRAME.extent}
        if settings.location_tokens and settings.vision_layers:  # the same pixels, as finer tokens
            model["image_tokens"] *= (OWN_POOL // POOL) ** 2
    return model | {"weights": _weights(folder), "instruction": settings.instruction or INSTRUCTION}


def open_policy(model: dict[str, Any], profile_folder: Path, token_budget: int = 4096) -> Policy:
    local = profile_folder / model["checkpoint"]
    frame = Frame(model["box_frame"]) if model["box_frame"] else None
    backbone = load_backbone(str(local) if local.is_dir() else model["checkpoint"], model["image_tokens"], frame)
    cache, prefix = profile_folder / "cache", model.get("query_prefix", "")
    kind = Solver if model.get("stepwise") else Policy
    return kind(backbone, model["max_new_tokens"], model["instruction"], token_budget, cache, prefix)


def load_policy(folder: Path | str) -> Policy:
    """A run's model, with the adapter, image budget, prompt and box frame that it was trained with."""
    run = model_run(folder)
    # An exported model names its own folder. Any other names a Hub model, or a folder from its profile's.
    exported = run.record["inputs"]["checkpoint"] == "."
    policy = open_policy(run.record["inputs"], run.folder if exported else run.profile_folder)
    if exported:
        policy.vision.folder = None
    if run.adapter.exists():
        load_adapter(policy.backbone, run.adapter).eval()
    return policy


def _weights(folder: Path) -> list[str]:
    """Digests of a local model's weights. A Hub name stands for itself."""
    return [file_digest(path) for path in sorted(folder.glob("*")) if path.suffix in (".safetensors", ".bin")]


def _made_model(settings: Settings, data: Data | None, words: bool = False) -> Path:
    """The folder is named by its inputs, so it stays in place for every run that was trained on it."""
    if settings.checkpoint == DEMO:
        inputs = settings.named("checkpoint", "pretrain_steps")
    else:
        inputs = settings.named("checkpoint") | {"weights": _weights(Path(settings.checkpoint))}
        if settings.location_tokens and settings.language_layers:
            inputs |= settings.named("language_layers")
        if data and settings.location_tokens and settings.vision_layers:
            inputs |= settings.named("vision_layers", "tower_steps", "image_tokens") | {"data": data.fingerprint}
    if words:
        inputs |= {"words": digest(task_words(), SHARPNESS)}
    folder = settings.folder / "models" / f"{settings.backbone}-{digest(inputs)[:8]}"
    if not Run(folder).finished:
        with stage(folder, inputs, settings):
            if settings.checkpoint == DEMO and not words:
                Pretrainer(backbone := newborn(), settings.pretrain_steps, folder / "checkpoints").fit()
                team.by_the_first(lambda: backbone.save(folder))
            else:
                base = _made_model(settings, data) if words and settings.checkpoint == DEMO else None
                team.by_the_first(lambda: _make(settings, data, words, base).save(folder))
    return folder


def _make(settings: Settings, data: Data | None, words: bool, demo: Path | None) -> Backbone:
    if settings.checkpoint.startswith(RANDOM):
        return untrained(settings.checkpoint.removeprefix(RANDOM), task_words() if words else ())
    if demo:
        return with_task_words(load_backbone(str(demo), settings.image_tokens, FRAME))
    backbone = load_backbone(settings.checkpoint, settings.image_tokens)
    codes = add_location_tokens(backbone.model.cpu().float(), backbone.tokenizer)
    small = isinstance(backbone, SmolVLM) and backbone.model.config.scale_factor == OWN_POOL
    if (settings.vision_layers or settings.language_layers) and not small:
        raise InputError(f"{settings.backbone} is not a small SmolVLM, and cannot be cut. Turn location_tokens off.")
    if settings.language_layers:
        decoder = backbone.model.get_decoder()
        del decoder.layers[settings.language_layers :]
        backbone.model.config.text_config.num_hidden_layers = len(decoder.layers)
    if data and settings.vision_layers:
        teach_tower(backbone, data.train, codes, settings.vision_layers, settings.tower_steps)
    return backbone
