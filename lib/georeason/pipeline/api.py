"""`train_sft` and `train_rl`: a training stage on any model and examples, with no profile or params folder."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from georeason.data.answers import INSTRUCTION, POINTING_INSTRUCTION, boxes_of
from georeason.data.examples import (
    POINTING,
    Example,
    check_images,
    listed,
    rendering_of,
    with_validation,
    write_records,
)
from georeason.data.overwrites import refuse_overwrite
from georeason.geosolver.tasks.problems import as_problems
from georeason.geosolver.tasks.traces import instruction_for
from georeason.pipeline.data import asked_as_released, with_room
from georeason.pipeline.models import describe_model, describe_run
from georeason.pipeline.named_models import READING, Model, find_model
from georeason.pipeline.sources import EXAMPLES
from georeason.pipeline.training import fine_tune, open_learner, reinforce
from georeason.remotezero.method import among
from georeason.runs.folders import Run
from georeason.runs.splits import Data
from georeason.runs.stages import Stage
from georeason.settings.combined import Settings
from georeason.settings.configs import Machine, SftConfig
from georeason.settings.loading import refuse_others, validated
from georeason.settings.rl import RlConfig
from georeason.support import distributed
from georeason.support.errors import InputError
from georeason.train.method import Method

CACHE = ".georeason"  # beside the run: the vision cache, and 8-bit copies of rasters
# What both functions take, beside their own configuration.
SHARED = (
    *READING,
    "bands",
    "nodata",
    "keep_stale",
    "redo_stale",
    *Machine.model_fields.keys() - {"profile", "out", "gpus"},
)
AnyModel = Run | Path | str
Examples = Sequence[Example] | Path | str


def train_sft(model: AnyModel, examples: Examples, out: Path | str, **settings: Any) -> Run:
    """Fine-tune a LoRA adapter on the training split, and answer the test split. `out` is the run's folder.

    `model` is a run, an export, a checkpoint's folder or a Hub name. `settings` are those of docs/settings.md.
    Called again, it resumes the run, or returns it if it has finished.
    """
    refuse_others(settings, {*SftConfig.model_fields, *SHARED}, "train_sft")
    return _train(model, examples, out, settings, SftConfig, _fine_tune)


def train_rl(model: AnyModel, examples: Examples, method: Method, out: Path | str, **settings: Any) -> Run:
    """As `train_sft`, by reinforcement learning with `method`. The KL reference is `model` as it is given."""
    if not isinstance(method, Method):
        raise InputError(f"method must be a Method, such as gr.EAR or gr.Method(rewards=[...]), and not {method!r}.")
    refuse_others(settings, {*RlConfig.model_fields, *SHARED}, "train_rl (the Method has its own)")
    return _train(model, examples, out, settings, RlConfig, _reinforce, method)


def _train(
    name: AnyModel,
    examples: Examples,
    out: Path | str,
    typed: dict[str, Any],
    config: type[SftConfig | RlConfig],
    work: Callable[..., None],
    method: Method | None = None,
) -> Run:
    model, (origin, given), folder = find_model(name), listed(examples), Path(out).expanduser().resolve()
    refuse_overwrite([folder], [origin, *model.folders], "out")
    if any(folder.is_relative_to(source.resolve()) for source in model.folders):
        raise InputError(f"{folder} lies inside the model {name}, which is an input. Choose another out.")
    if not any(example.split == "train" and (method or not _lacks_label(example)) for example in given):
        raise InputError(f"{origin} has no {'' if method else 'labelled '}example whose split is train. Add some.")
    check_images(given, origin)
    settings = _settings(model, folder, str(origin.resolve() if origin.exists() else folder / EXAMPLES), typed)
    stepwise = model.description.get("stepwise") or any(example.task not in POINTING for example in given)
    if stepwise:
        given = [e if _lacks_label(e) else as_problems([e], origin)[0] for e in given]
    if typed.get("grpo_validations" if method else "sft_validations") != 0 and not all(map(_lacks_label, given)):
        given = with_validation(given)
    data = Data.shown(origin, given, rendering_of(given, settings.bands, settings.nodata, model.rendering), settings)
    if model.run:
        description = describe_run(model.run) | settings.model_dump(
            include={*READING} & typed.keys() - {"token_budget"}
        )
    else:
        description = describe_model(settings := asked_as_released(settings, data), None)
    settings = with_room(settings, description["image_tokens"], description["max_new_tokens"], given, keep=typed)
    if stepwise:
        description |= {"stepwise": True, "sft_max_length": settings.sft_max_length}
    if "instruction" not in typed:
        description["instruction"] = _instruction(model, description, data.train)
    work = partial(work, given, data, model.run)
    return Stage(folder, config.of(settings), work, description, data, {"start": model.run}, method).run(settings)


def _settings(model: Model, folder: Path, data: str, typed: dict[str, Any]) -> Settings:
    if isinstance(model.source, Run):
        stored = model.source.record.get(
            "settings", {"checkpoint": str(model.source.folder), "backbone": model.source.folder.name}
        )
        known = {name: stored[name] for name in ("checkpoint", "backbone")} | model.source.lora
        known |= {"trains": model.source.trains}
    else:
        known = model.source.model_dump(exclude_unset=True)
    settings = validated(Settings, known | typed | {"profile": "", "out": folder.with_name(CACHE), "data": data})
    settings._typed = typed
    return settings


def _instruction(model: Model, description: dict[str, Any], train: Sequence[Any]) -> str:
    """A run keeps its own for as long as its kind of answer stays."""
    if description.get("stepwise") and not model.description.get("stepwise"):
        return instruction_for(train)
    instruction, has_objects = description["instruction"], any(boxes_of(e.entities, "object") for e in train)
    if has_objects:
        return INSTRUCTION if instruction == POINTING_INSTRUCTION else instruction
    return POINTING_INSTRUCTION if instruction == INSTRUCTION and not model.run else instruction


def _lacks_label(example: Example) -> bool:
    return example.task in POINTING and example.unlabelled


def _fine_tune(
    examples: list[Example], data: Data, start: Run | None, run: Run, config: SftConfig, machine: Machine
) -> None:
    distributed.on_main_process(partial(write_records, run.folder / EXAMPLES, examples))
    fine_tune(run, open_learner(run.inputs, config, machine, start, config.sft_dropout), data, config, machine)


def _reinforce(
    examples: list[Example], data: Data, start: Run | None, run: Run, config: RlConfig, machine: Machine, method: Method
) -> None:
    distributed.on_main_process(partial(write_records, run.folder / EXAMPLES, examples))
    reinforce(run, open_learner(run.inputs, config, machine, start), data, config, machine, among(method, data.train))
