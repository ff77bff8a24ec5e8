"""EAR's three stages, the columns of Table 2: baseline, SFT, and entity-aware GRPO."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from georeason.ear.controls import median_boxes, shuffled_images
from georeason.ear.method import EAR, ear_method
from georeason.ear.results import LENIENT, STAGES
from georeason.pipeline.data import asked_as_released, prepare_data
from georeason.pipeline.evaluation import store_predictions, store_test_answers
from georeason.pipeline.models import continuing, describe_model, open_policy
from georeason.pipeline.training import fine_tune, open_learner, reinforce
from georeason.rewards import RewardFunction
from georeason.runs.content import check_same_base
from georeason.runs.folders import Run, run_folder
from georeason.runs.reach import reach
from georeason.runs.splits import Data
from georeason.runs.stages import Stage
from georeason.settings.combined import Settings
from georeason.settings.configs import Config, Machine, SftConfig
from georeason.settings.rl import EarConfig
from georeason.support.errors import InputError
from georeason.train.method import Method


def run_baseline(settings: Settings, data: Data) -> Run:
    """The test answers of the backbone as it comes: without added tokens, which mean nothing untrained."""
    check_examples(settings, data)
    settings = asked_as_released(settings, data)
    return baseline_stage(settings, data).run(settings)


def run_sft(settings: Settings, data: Data) -> Run:
    """A new LoRA adapter, trained on the examples with reasoning."""
    check_examples(settings, data)
    settings = asked_as_released(settings, data)
    return sft_stage(settings, data).run(settings)


def run_ear(
    settings: Settings, data: Data, sft: Run, rewards: Sequence[RewardFunction] = (), method: Method | None = None
) -> Run:
    """GRPO, continuing the SFT adapter if `cold_start`. `method` replaces EAR's, and `rewards` only its rewards."""
    settings, method = asked_as_released(settings, data), method or ear_method(settings)
    stage = ear_stage(settings, data, sft, replace(method, rewards=list(rewards or method.rewards)))
    if settings.cold_start:
        check_same_base(sft, stage.inputs)
    return stage.run(settings)


def baseline_stage(settings: Settings, data: Data) -> Stage[Config]:
    model = describe_model(settings.model_copy(update={"location_tokens": False}), None)
    return Stage(run_folder(settings, "baseline"), Config(), partial(_answer, data), model, data)


def sft_stage(settings: Settings, data: Data) -> Stage[SftConfig]:
    model = describe_model(settings, data)
    return Stage(run_folder(settings, "sft"), SftConfig.of(settings), partial(_fine_tune, data), model, data)


def ear_stage(settings: Settings, data: Data, sft: Run, method: Method | None = None) -> Stage[EarConfig]:
    model, after = describe_model(settings, data), {"sft": sft} if settings.cold_start else {}
    model, standard = continuing(sft, model) if after else model, partial(ear_method, settings)
    folder, work = run_folder(settings, "ear"), partial(_reinforce, data, after.get("sft"))
    return Stage(folder, EarConfig.of(settings), work, model, data, after, method or standard(), standard)


def taught_model(settings: Settings) -> dict[str, Any]:
    """For other methods, a backbone that cannot point as it comes: its model, and the SFT run that taught it to.

    That run has seen all the answers. It is EAR's own, unless EAR leaves some to RL.
    """
    whole = {"sft_share": 1.0, "sft_epochs": settings.taught_epochs or settings.sft_epochs}
    is_ears = all(getattr(settings, name) == value for name, value in whole.items())
    standard = settings.model_copy(update=whole | {"seed": 0, "variant": "" if is_ears else "all"})
    sft = run_sft(standard, data := prepare_data(standard))
    return continuing(sft, describe_model(standard, data)) | {"taught": sft.folder.name, "taught_with": sft.key}


def unfinished_stages(settings: Settings, data: Data) -> set[str]:
    """The stages that these settings still have work for. `finished` comes first, as a stage may build a model."""
    settings = asked_as_released(settings, data)
    baseline, sft, _ = (Run(run_folder(settings, name)) for name in STAGES)
    todo = set() if baseline.finished and baseline_stage(settings, data).done else {"baseline"}
    if not (sft.finished and sft_stage(settings, data).done):
        return todo | {"sft", "ear"}
    return todo if ear_stage(settings, data, sft).done else todo | {"ear"}


def present_code() -> dict[str, str]:
    """Of the three stages, as a run would record it now."""
    return reach([_answer, _fine_tune, _reinforce, ear_method, *EAR.parts]).code


def check_examples(settings: Settings, data: Data) -> None:
    if not data.with_reasoning and not settings.sft_all:
        origin = settings.data or data.path
        raise InputError(
            f"No training example of {origin} has reasoning, which EAR's SFT needs. "
            "Fill in some 'think' fields, or set sft_all=true to train without."
        )


def _answer(data: Data, run: Run, _: Config, machine: Machine) -> None:
    policy = open_policy(run.record["inputs"], machine.folder, machine.token_budget)
    store_test_answers(run, policy, data)
    store_predictions(run, LENIENT, lambda: policy.read_leniently(data.test, run.predictions()))


def _fine_tune(data: Data, run: Run, config: SftConfig, machine: Machine) -> None:
    learner = open_learner(run.record["inputs"], config, machine, dropout=config.sft_dropout)
    learner[0].check_lengths(data.train, machine.grpo_max_length, taught=False)  # now, not hours from now
    fine_tune(run, learner, data, config, machine)


def _reinforce(data: Data, sft: Run | None, run: Run, config: EarConfig, machine: Machine, method: Method) -> None:
    learner = open_learner(run.record["inputs"], config, machine, sft)
    reinforce(run, learner, data, config, machine, method)
    store_predictions(run, "shuffled_images", partial(shuffled_images, learner[0], data.test))
    store_predictions(run, "median_box", partial(median_boxes, data.train, data.test))
