"""The work of a training stage. `train_sft`, `train_rl` and every paper's stages are calls to these."""

import math
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, get_args

from peft import PeftModel

from georeason.data.examples import POINTING, E, Example, by_image
from georeason.engine.policy import Policy
from georeason.evaluation.metrics import measure
from georeason.geosolver.solver import Solver
from georeason.geosolver.tasks.metrics import task_rates
from georeason.geosolver.tasks.problems import Problem, as_problems
from georeason.pipeline.evaluation import store_test_answers
from georeason.pipeline.models import open_policy
from georeason.runs.folders import Run
from georeason.runs.splits import Splits
from georeason.settings.configs import Machine, SftConfig, TaughtConfig, TrainingConfig, Trains
from georeason.settings.rl import RlConfig
from georeason.support import distributed
from georeason.support.batching import spread
from georeason.support.errors import InputError
from georeason.support.files import write_json
from georeason.train.adapters import TRAINED, load_adapter, load_weights, merge_adapter, new_adapter
from georeason.train.all_weights import AllWeights
from georeason.train.budget import BudgetedTrainer
from georeason.train.loop import Schedule, TreeTrainer, Validate
from georeason.train.method import Method
from georeason.train.rl import RLTrainer
from georeason.train.sft import SupervisedTrainer

PARTS = get_args(Trains)
Learner = tuple[Policy, PeftModel]  # a policy, and the adapter on it that trains


def open_learner(
    model: dict[str, Any], config: TrainingConfig, machine: Machine, start: Run | None = None, dropout: float = 0.0
) -> Learner:
    """With the adapter of `start` if that has one, and else with a new one."""
    shape = {"lora_rank": config.lora_rank, "lora_alpha": config.lora_alpha}
    if start and start.lora not in ({}, shape):
        raise InputError(
            f"The adapter of {start.folder} has {start.lora}, and cannot go on with {shape}. Keep its own."
        )
    if config.trains == "all" and model.get("load_in_4bit"):
        raise InputError("4-bit weights cannot be trained. Set load_in_4bit=false, or trains=tower for LoRA.")
    is_base = start and model["checkpoint"] == str(start.weights)
    if start and not is_base and PARTS.index(start.trains) > PARTS.index(config.trains):
        raise InputError(f"{start.folder} has trains={start.trains}, and would lose weights with less. Keep its own.")
    if start and start.weights.is_dir():
        model = model | {"checkpoint": str(start.weights), "revision": None}
    policy = open_policy(model, machine.folder, machine.token_budget)
    if start and start.lora and config.trains == "all":
        merge_adapter(load_adapter(policy.backbone, start.adapter))
    adapter = new_adapter(policy.backbone, config.lora_rank, config.lora_alpha, dropout, config.seed, config.trains)
    if start and start.lora and config.trains != "all":
        load_weights(adapter, start.adapter)
    return policy, adapter.eval()


def refuse_all_weights(config: TrainingConfig, paper: str) -> None:
    if config.trains == "all":
        raise InputError(
            f"{paper} keeps several adapters on one base model, which trains=all would change. Set trains=tower."
        )


def taught_examples(train: Sequence[Example], config: TaughtConfig) -> list[Example]:
    """Those with reasoning, as in EAR. All labelled ones if none has any, or if `sft_all` is set."""
    labelled = [example for example in train if not example.unlabelled]
    return labelled if config.sft_all else [example for example in labelled if example.think is not None] or labelled


def _of_some_images(examples: Sequence[E], share: float) -> list[E]:
    images = by_image(examples)
    shown = {group[0].image for group in spread(images, math.ceil(share * len(images)))}
    return [example for example in examples if example.image in shown]


def fine_tune(run: Run, learner: Learner, data: Splits[Any], config: SftConfig, machine: Machine) -> None:
    policy, adapter = learner
    if isinstance(policy, Solver):
        problems = _of_some_images([p for p in data.train if isinstance(p, Problem)], config.sft_share)
        examples: Sequence[Example] = policy.fitting(problems, machine.sft_max_length)
    else:
        if len(taught := taught_examples(data.train, config)) < len(data.train) and not machine.profile:
            print(f"SFT takes {len(taught):,} of {len(data.train):,} examples. For all, set sft_all=true.")
        policy.check_lengths(examples := _of_some_images(taught, config.sft_share), machine.sft_max_length, taught=True)
    steps = math.ceil(config.sft_epochs * math.ceil(len(by_image(examples)) / config.sft_batch))
    rate, warmup, validations = config.sft_learning_rate, config.sft_warmup, config.sft_validations
    schedule = schedule_for(config, machine, steps, config.sft_batch, rate, warmup, validations)
    validate = _validation(policy, data.val, validations)
    fit(run, SupervisedTrainer(policy, adapter, examples, schedule, run.folder / "checkpoints", validate))
    store_test_answers(run, policy, data)


def reinforce(
    run: Run,
    learner: Learner,
    data: Splits[Any],
    config: RlConfig,
    machine: Machine,
    method: Method,
    examples: Sequence[Example] | None = None,
    budget: int | None = None,
) -> None:
    """On `examples` in place of the training split, if given. With a `budget`, until it has sampled so many tokens."""
    (policy, adapter), examples = learner, data.train if examples is None else examples
    if not isinstance(policy, Solver):
        policy.check_lengths(examples, machine.grpo_max_length, taught=False)
    steps = config.grpo_steps or math.ceil(config.grpo_epochs * math.ceil(len(examples) / config.grpo_prompts))
    rate, warmup, validations = config.grpo_learning_rate, config.grpo_warmup, config.grpo_validations
    trainer = (partial(BudgetedTrainer, budget=budget, warmup=warmup) if budget else RLTrainer)(
        policy,
        adapter,
        examples,
        schedule_for(config, machine, steps, config.grpo_prompts, rate, warmup, validations),
        run.folder / "checkpoints",
        method,
        temperature=config.grpo_temperature,
        beta=config.grpo_beta,
        options=config,
        validate=_validation(policy, data.val, validations),
        record=run.folder,
    )
    fit(run, trainer)
    store_test_answers(run, policy, data)


def schedule_for(
    config: TrainingConfig, machine: Machine, steps: int, batch: int, rate: float, warmup: float, validations: int = 1
) -> Schedule:
    if machine.report_to != "none" and not find_spec(machine.report_to):
        raise InputError(f"report_to={machine.report_to} needs that package. Run: pip install {machine.report_to}")
    shared = config.model_dump(include={"weight_decay", "seed", "optimizer"})
    shared |= machine.model_dump(include={"activation_checkpointing", "report_to"})
    return Schedule(steps, batch, rate, warmup, validations=validations, **shared)


def fit(run: Run, trainer: TreeTrainer) -> None:
    write_json(run.folder / "log.json", trainer.fit())
    save_adapter(run, trainer.model)


def save_adapter(run: Run, adapter: PeftModel) -> None:
    save = partial(adapter.save_pretrained, run.adapter, selected_adapters=[TRAINED], save_embedding_layers=False)
    distributed.on_main_process(
        partial(adapter.backbone.save, run.weights) if isinstance(adapter, AllWeights) else save
    )


def _validation(policy: Policy, examples: Sequence[Example], validations: int) -> Validate | None:
    """None if there is nothing to pick a checkpoint by."""

    def validate() -> dict[str, float]:
        if isinstance(policy, Solver):
            return {"mean": task_rates(as_problems(examples), policy.predict(examples))["all"].estimate.value}
        return {name: estimate.value for name, estimate in measure(examples, policy.predict(examples)).items()}

    labelled = any(example.entities or example.task not in POINTING for example in examples)
    return validate if validations and labelled else None
