"""RemoteZero's rounds: GRPO against a crop verifier, which is the policy of the round before."""

import math
import random
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

from georeason.answers import POINTING_INSTRUCTION
from georeason.backbones import load_backbone
from georeason.data.examples import Example, write_records
from georeason.data.images import open_image
from georeason.endpoint import Endpoint
from georeason.errors import InputError
from georeason.files import digest, write_json
from georeason.pipeline.data import Data, is_nwpu
from georeason.pipeline.ear import taught_model
from georeason.pipeline.models import describe_model, open_policy
from georeason.pipeline.runs import Run, run_folder, stage
from georeason.pipeline.training import fit, save_adapter, schedule_for
from georeason.rewards import RewardFunction, ear_reward_functions
from georeason.rewards.verifier import CropReward, Verifier, crop
from georeason.segmenter import Segmenter
from georeason.settings import Settings
from georeason.train.grpo import Groups
from georeason.train.lora import Snapshot, load_weights, new_adapter
from georeason.train.rl import RLTrainer
from georeason.verifiers import QUESTION, LocalVerifier, RemoteVerifier

PROBES = 128
SAYS_YES, TINY_MASS = 0.9, 0.1


class Learner:
    """One copy of the base weights, which is the policy, its KL reference and its own verifier."""

    def __init__(self, settings: Settings, model: dict[str, Any]) -> None:
        self.settings, self.question = settings, settings.verifier_question or QUESTION
        self.policy = open_policy(model, settings.folder, settings.token_budget)
        self.adapter = new_adapter(self.policy.backbone, settings.lora_rank, settings.lora_alpha, seed=settings.seed)
        self.base = Snapshot(self.adapter)  # a new adapter changes nothing

    def continue_from(self, run: Run) -> None:
        if run.adapter.exists():
            load_weights(self.adapter, run.adapter)

    def verifier(self, number: int) -> Verifier:
        """For the round that starts from the adapter as it is now."""
        if number == 1 or not self.settings.zero_evolve:
            return self._first_verifier
        self.__dict__.pop("_first_verifier", None)  # another model's memory
        return LocalVerifier(self.policy.backbone, self.question, Snapshot(self.adapter), self.settings.token_budget)

    def reward(self, verifier: Verifier, tight: bool) -> CropReward:
        own = self.settings.zero_padding, self.settings.zero_penalty, self.settings.zero_free_share
        fits = self._segmenter.fits if tight else None
        return CropReward(verifier, self.policy.answers_in_pixels, *own, fits)

    @cached_property
    def _segmenter(self) -> Segmenter:
        return Segmenter(self.settings.segmenter, self.settings.segmenter_side)

    @cached_property
    def _first_verifier(self) -> Verifier:
        settings = self.settings
        if settings.verifier_url:
            return RemoteVerifier(Endpoint(settings.verifier, settings.verifier_url), self.question)
        if settings.verifier:
            other = load_backbone(settings.verifier, settings.image_tokens)
            return LocalVerifier(other, self.question, token_budget=settings.token_budget)
        return LocalVerifier(self.policy.backbone, self.question, self.base, settings.token_budget)


def is_tight(settings: Settings, number: int) -> bool:
    """The tight reward refines boxes. From the first round, its noise would slow the search for the right object."""
    return settings.tight_reward and number > max(0, settings.zero_rounds - settings.tight_rounds)


def round_names(runs: Sequence[Run]) -> list[str]:
    return ["start", *(f"round{number}" for number in range(1, len(runs)))]


def starting_model(settings: Settings, data: Data) -> dict[str, Any]:
    """A backbone that cannot point as it comes starts from EAR's SFT run, which did use labels."""
    if settings.location_tokens:
        if not is_nwpu(settings):
            raise InputError(
                f"{settings.backbone} has not learnt to point, so no sample would earn a reward. "
                "Choose a backbone that draws boxes as it comes."
            )
        return taught_model(settings)
    prompt = {
        "instruction": settings.zero_instruction or POINTING_INSTRUCTION,
        "query_prefix": settings.zero_query_prefix,
    }
    return describe_model(settings, data) | prompt


def run_rounds(settings: Settings, data: Data) -> list[Run]:
    """The starting model, then each round. A round ends with its last weights: choosing others would use labels."""
    model = starting_model(settings, data)
    method = settings.named(
        *("seed", "optimizer", "weight_decay", "lora_", "zero_", "verifier", "verifier_"),
        *("grpo_prompts", "grpo_generations", "grpo_learning_rate", "grpo_warmup", "grpo_beta", "grpo_temperature"),
    )
    if not settings.zero_growing:
        del method["zero_rounds"]  # so that more rounds go on from fewer
    runs, learner = list[Run](), None
    for number in range(settings.zero_rounds + 1):
        inputs = model | {"data": data.fingerprint} | (method | {"previous": runs[-1].key} if runs else {})
        if is_tight(settings, number):
            inputs |= settings.named("tight_reward", "segmenter", "segmenter_")
        with stage(run_folder(settings, f"round{number}" if number else "start"), inputs, settings) as run:
            if not run.finished:
                learner = learner or Learner(settings, model)
                if runs:
                    learner.continue_from(runs[-1])
                    _train(learner, data, run, number)
                elif "taught" in model:
                    learner.continue_from(Run(run.folder.with_name(model["taught"])))
                    save_adapter(run, learner.adapter)
                write_records(run.folder / "predictions.jsonl", learner.policy.predict(data.test))
        runs.append(run)
    return runs


def _train(learner: Learner, data: Data, run: Run, number: int) -> None:
    settings = learner.settings
    examples = sorted(data.train, key=lambda example: digest(example.id))
    probes = examples[:PROBES]
    if settings.zero_growing:
        examples = examples[: math.ceil(len(examples) * number / settings.zero_rounds)]
    learner.policy.check_lengths(examples, settings.grpo_max_length, taught=False)
    if settings.zero_labels:
        if not all(example.entities for example in examples):
            raise InputError(f"zero_labels needs a box in every training example of {data.path}. Turn it off.")
        rewards: list[RewardFunction] = ear_reward_functions()
    else:
        examples = [example.model_copy(update={"entities": [], "mask_rle": None}) for example in examples]
        verifier = learner.verifier(number)
        write_json(run.folder / "drift.json", probe(verifier, probes, number))
        rewards = [learner.reward(verifier, is_tight(settings, number))]
    steps = settings.zero_steps or math.ceil(len(examples) / settings.grpo_prompts)
    own = settings.model_copy(update={"seed": 1000 * settings.seed + number})
    trainer = RLTrainer(
        learner.policy,
        learner.adapter,
        examples,
        schedule_for(own, "grpo", steps, settings.grpo_prompts, settings.zero_learning_rate),
        run.folder / "checkpoints",
        explore=Groups(settings.grpo_generations),
        rewards=rewards,
        temperature=settings.grpo_temperature,
        beta=settings.grpo_beta,
    )
    fit(run, trainer)


def probe(verifier: Verifier, examples: Sequence[Example], number: int) -> dict[str, Any]:
    """Verdicts on the same random crops in every round. Few of them show the target, so most should be no."""
    rng, crops = random.Random(0), []
    for image in (open_image(example.image) for example in examples):
        width, height = (max(1, side // 4) for side in image.size)
        x, y = rng.randint(0, image.width - width), rng.randint(0, image.height - height)
        crops.append(crop(image, (x, y, x + width, y + height)))
    verdicts = verifier(crops, [example.query for example in examples])
    confidences, mass = [verdict.confidence for verdict in verdicts], fmean(map(sum, verdicts))
    print(f"Round {number}: on random crops the verifier's confidence is {fmean(confidences):.2f}", flush=True)
    if fmean(confidences) > SAYS_YES:
        print(
            "It says yes to nearly everything, so its rewards teach little. Set zero_evolve=false, or another verifier."
        )
    if mass < TINY_MASS:
        print(
            f"Yes and no hold only {mass:.1%} of its probability. Reword verifier_question, or choose another verifier."
        )
    return {"confidences": confidences, "verdict_mass": mass}
