"""RemoteZero's rounds: learning from a crop verifier, which in the paper is the policy of the round before."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from georeason.data.answers import POINTING_INSTRUCTION
from georeason.data.examples import Example, read_examples, write_records
from georeason.pipeline.ear import taught_model
from georeason.pipeline.evaluation import store_test_answers
from georeason.pipeline.models import continuing, describe_model, open_policy
from georeason.pipeline.sources import is_nwpu
from georeason.pipeline.training import Learner, fine_tune, open_learner, refuse_all_weights, reinforce, save_adapter
from georeason.remotezero.imitation import best_of_groups, without_labels
from georeason.remotezero.method import among
from georeason.remotezero.reward import CropReward
from georeason.remotezero.rounds import PROBES, is_tight, probe, round_method, tight_settings
from georeason.runs.folders import Run, run_folder
from georeason.runs.splits import Data
from georeason.runs.stages import Stage
from georeason.settings.combined import Settings
from georeason.settings.configs import Config, Machine, SftConfig
from georeason.settings.remotezero import BestAnswersConfig, RoundConfig
from georeason.settings.rl import RlConfig
from georeason.support import distributed
from georeason.support.errors import InputError
from georeason.support.files import digest, write_json
from georeason.train.adapters import load_adapter
from georeason.train.method import Method

BEST_ANSWERS = "best_answers.jsonl"


def starting_model(settings: Settings, data: Data) -> dict[str, Any]:
    """A backbone that cannot point as it comes starts from EAR's SFT run, which did use labels."""
    refuse_all_weights(settings, "RemoteZero")
    if settings.location_tokens:
        if not is_nwpu(settings):
            raise InputError(
                f"{settings.backbone} has not learnt to point, so no sample would earn a reward. "
                "Choose a backbone that draws boxes as it comes."
            )
        return taught_model(settings)
    instruction = settings.zero_instruction or POINTING_INSTRUCTION
    return describe_model(settings, data) | {"instruction": instruction, "query_prefix": settings.zero_query_prefix}


def run_rounds(settings: Settings, data: Data, method: Method | None = None) -> list[Run]:
    """The starting model, then each round. `method` replaces the first round's, from which the others' follow.

    A round ends with its last weights: choosing others would use labels.
    """
    if settings.zero_labels and settings.zero_update == "imitation":
        raise InputError("zero_labels trains by GRPO on the true boxes. Set zero_update=grpo with it.")
    model = starting_model(settings, data)
    runs = [Stage(run_folder(settings, "start"), Config(), partial(_start, data), model, data).run(settings)]
    # Each round names the first verifier's content, since the tables compare last rounds alone.
    inputs = continuing(runs[0], model) | round_method(settings, 1, method).inputs()
    if settings.zero_growing:  # otherwise the number of rounds does not count, so that more go on from fewer
        inputs["zero_rounds"] = settings.zero_rounds
    for number in range(1, settings.zero_rounds + 1):
        config = RoundConfig.of(settings, **tight_settings(settings.tight_reward and is_tight(settings, number)))
        folder, work = run_folder(settings, f"round{number}"), partial(_train, data, runs[-1], number)
        standard = partial(round_method, settings, number)
        stage = Stage(folder, config, work, inputs, data, {"previous": runs[-1]}, standard(method), standard)
        runs.append(stage.run(settings))
    return runs


def _start(data: Data, run: Run, _: Config, machine: Machine) -> None:
    policy = open_policy(model := run.record["inputs"], machine.folder, machine.token_budget)
    if "taught" in model:
        save_adapter(run, load_adapter(policy.backbone, Run(run.folder.with_name(model["taught"])).adapter).eval())
    store_test_answers(run, policy, data)


def _train(
    data: Data, previous: Run, number: int, run: Run, config: RoundConfig, machine: Machine, method: Method
) -> None:
    learner = open_learner(run.record["inputs"], config, machine, previous)
    examples = sorted(data.train, key=lambda example: digest(example.id))
    method = among(method, examples).bind(*learner)
    for reward in (reward for reward in method.rewards if isinstance(reward, CropReward)):
        write_json(run.folder / "drift.json", probe(reward.verifier, examples[:PROBES], number))
    if config.zero_growing:
        examples = examples[: math.ceil(len(examples) * number / run.inputs["zero_rounds"])]
    if not config.zero_labels:
        examples = list(map(without_labels, examples))
    elif not all(example.entities for example in examples):
        raise InputError(f"zero_labels needs a box in every training example of {data.path}. Turn it off.")
    rate, seed = config.zero_learning_rate or config.grpo_learning_rate, 1000 * config.seed + number
    config = config.model_copy(update={"grpo_learning_rate": rate, "seed": seed})
    if config.zero_update == "imitation":
        _imitate(run, learner, data, config, machine, method, examples)
    else:
        length = {"grpo_epochs": 1, "grpo_steps": config.zero_steps, "grpo_validations": 0}
        reinforce(run, learner, data, RlConfig.of(config, **length), machine, method, examples)


def _imitate(
    run: Run,
    learner: Learner,
    data: Data,
    config: RoundConfig,
    machine: Machine,
    method: Method,
    examples: Sequence[Example],
) -> None:
    """With `zero_steps`, it samples as many queries as GRPO would in these."""
    if not distributed.on_main_process((path := run.folder / BEST_ANSWERS).exists):
        count = config.zero_steps and config.zero_steps * config.grpo_prompts
        asked = sorted(examples, key=lambda example: digest(config.seed, example.id))[:count]
        answers = best_of_groups(learner[0], asked, method, BestAnswersConfig.of(config))
        distributed.on_main_process(partial(write_records, path, answers))
    length = {"sft_epochs": config.zero_epochs, "sft_batch": config.zero_batch, "sft_validations": 0}
    shared = config.model_dump(include={*SftConfig.model_fields})
    sft = SftConfig.model_validate(shared | length | {"sft_learning_rate": config.grpo_learning_rate})
    fine_tune(run, learner, Data(data.path, read_examples(path), [], data.test, data.fingerprint), sft, machine)
