"""EAR's three stages, the columns of Table 2: baseline, SFT, and entity-aware GRPO."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from georeason.controls import median_boxes, shuffled_images
from georeason.data.examples import Prediction, by_image, write_records
from georeason.errors import InputError
from georeason.metrics import measure
from georeason.pipeline.data import Data, prepare_data
from georeason.pipeline.models import describe_model, open_policy
from georeason.pipeline.runs import Run, run_folder, stage
from georeason.pipeline.training import fit, schedule_for
from georeason.policy import Policy
from georeason.rewards import EarWeights, RewardFunction, ear_reward_functions
from georeason.settings import Settings
from georeason.train.grpo import Groups
from georeason.train.lora import load_adapter, new_adapter
from georeason.train.rl import RLTrainer
from georeason.train.sft import SupervisedTrainer

STAGES = ("baseline", "sft", "ear")


def run_baseline(settings: Settings, data: Data) -> Run:
    """The test answers of the backbone as it comes: without added tokens, which mean nothing untrained."""
    check_examples(settings, data)
    inputs = _baseline_inputs(settings, data)
    with stage(run_folder(settings, "baseline"), inputs, settings) as run:
        if not run.finished:
            policy = open_policy(inputs, settings.folder, settings.token_budget)
            _predict(run, predictions=partial(policy.predict, data.test))
    return run


def run_sft(settings: Settings, data: Data) -> Run:
    """A new LoRA adapter, trained on the examples with reasoning."""
    check_examples(settings, data)
    inputs = sft_inputs(settings, data)
    with stage(run_folder(settings, "sft"), inputs, settings) as run:
        if not run.finished:
            policy, examples = open_policy(inputs, settings.folder, settings.token_budget), data.with_reasoning
            check_lengths(policy, settings, data)  # GRPO's too: now, not hours from now
            adapter = new_adapter(
                policy.backbone, settings.lora_rank, settings.lora_alpha, settings.sft_dropout, settings.seed
            )
            steps = math.ceil(settings.sft_epochs * math.ceil(len(by_image(examples)) / settings.sft_batch))
            schedule = schedule_for(settings, "sft", steps, settings.sft_batch)
            validate = partial(_validate, policy, data)
            fit(run, SupervisedTrainer(policy, adapter, examples, schedule, run.folder / "checkpoints", validate))
            _predict(run, predictions=partial(policy.predict, data.test))
    return run


def run_ear(settings: Settings, data: Data, sft: Run, rewards: Sequence[RewardFunction] | None = None) -> Run:
    """GRPO on all training examples, continuing the SFT adapter if `cold_start`. `rewards` replaces EAR's three."""
    inputs = _ear_inputs(settings, data, sft, rewards or [])
    weights = EarWeights(
        settings.reward_tags, settings.reward_valid_entity, settings.reward_relation, settings.reward_count_missed
    )
    with stage(run_folder(settings, "ear"), inputs, settings) as run:
        if not run.finished:
            policy = open_policy(inputs, settings.folder, settings.token_budget)
            policy.check_lengths(data.train, settings.grpo_max_length, taught=False)
            per_epoch = math.ceil(len(data.train) / settings.grpo_prompts)
            steps = settings.grpo_steps or math.ceil(settings.grpo_epochs * per_epoch)
            if settings.cold_start:
                adapter = load_adapter(policy.backbone, sft.adapter)
            else:
                adapter = new_adapter(policy.backbone, settings.lora_rank, settings.lora_alpha, seed=settings.seed)
            trainer = RLTrainer(
                policy,
                adapter,
                data.train,
                schedule_for(settings, "grpo", steps, settings.grpo_prompts),
                run.folder / "checkpoints",
                explore=Groups(settings.grpo_generations),
                rewards=rewards or ear_reward_functions(weights),
                temperature=settings.grpo_temperature,
                beta=settings.grpo_beta,
                validate=partial(_validate, policy, data),
            )
            fit(run, trainer)
            _predict(
                run,
                predictions=partial(policy.predict, data.test),
                shuffled_images=partial(shuffled_images, policy, data.test),
                median_box=partial(median_boxes, data.train, data.test),
            )
    return run


def taught_model(settings: Settings) -> dict[str, Any]:
    """For other methods, a backbone that cannot point as it comes: its model, and the SFT run that taught it to."""
    standard = settings.model_copy(update={"seed": 0, "variant": ""})
    sft = run_sft(standard, data := prepare_data(standard))
    return describe_model(standard, data) | {"taught": sft.folder.name, "taught_with": sft.key}


def unfinished_stages(settings: Settings, data: Data) -> set[str]:
    """The stages that these settings still have work for. `finished` comes first, as inputs may build a model."""
    baseline, sft, ear = (Run(run_folder(settings, name)) for name in STAGES)
    todo = set() if baseline.finished and baseline.finished_with(_baseline_inputs(settings, data)) else {"baseline"}
    if not (sft.finished and sft.finished_with(sft_inputs(settings, data))):
        return todo | {"sft", "ear"}
    return todo if ear.finished_with(_ear_inputs(settings, data, sft, [])) else todo | {"ear"}


def check_lengths(policy: Policy, settings: Settings, data: Data) -> None:
    policy.check_lengths(data.with_reasoning, settings.sft_max_length, taught=True)
    policy.check_lengths(data.train, settings.grpo_max_length, taught=False)


def check_examples(settings: Settings, data: Data) -> None:
    if not data.with_reasoning:
        origin = settings.data or data.path
        raise InputError(
            f"No training example of {origin} has reasoning, which SFT needs. Fill in some 'think' fields."
        )


def _inputs(settings: Settings, data: Data, *names: str) -> dict[str, Any]:
    return describe_model(settings, data) | settings.named(*names) | {"data": data.fingerprint}


def _baseline_inputs(settings: Settings, data: Data) -> dict[str, Any]:
    return describe_model(settings.model_copy(update={"location_tokens": False}), None) | {"data": data.fingerprint}


def sft_inputs(settings: Settings, data: Data) -> dict[str, Any]:
    return _inputs(settings, data, "seed", "optimizer", "weight_decay", "lora_", "sft_")


def _ear_inputs(settings: Settings, data: Data, sft: Run, rewards: Sequence[RewardFunction]) -> dict[str, Any]:
    start = {"sft": sft.key} if settings.cold_start else settings.named("cold_start", "lora_")
    inputs = _inputs(settings, data, "seed", "optimizer", "weight_decay", "grpo_", "reward_")
    return inputs | start | {"rewards": [_identify(function) for function in rewards]}


def _validate(policy: Policy, data: Data) -> dict[str, float]:
    return {name: estimate.value for name, estimate in measure(data.val, policy.predict(data.val)).items()}


def _predict(run: Run, **makers: Callable[[], list[Prediction]]) -> None:
    for name, make in makers.items():
        if not (path := run.folder / f"{name}.jsonl").exists():
            write_records(path, make())


def _identify(function: Any) -> Any:
    """A reward's code and the plain values that it reads, so that editing either starts a new run."""
    if isinstance(function, partial):
        return [_identify(function.func), repr(function.args), repr(function.keywords)]
    if not inspect.isfunction(function):
        return [_identify(type(function).__call__), _plain(vars(function))]
    try:
        code = inspect.getsource(function)
    except OSError:  # typed at a prompt
        code = repr((function.__code__.co_code, function.__code__.co_names, function.__code__.co_consts))
    read = inspect.getclosurevars(function)
    return [code, _plain({**read.globals, **read.nonlocals})]


def _plain(values: dict[str, Any]) -> dict[str, str]:
    kinds = (int, float, str, tuple, EarWeights)
    return {name: repr(value) for name, value in values.items() if isinstance(value, kinds)}
