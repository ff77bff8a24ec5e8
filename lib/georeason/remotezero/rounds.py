"""What changes from round to round of RemoteZero, and how its verifier is watched."""

import random
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from georeason.data.examples import Example
from georeason.data.images import open_image
from georeason.remotezero.method import POLICY, VerifierReward, remotezero_method
from georeason.remotezero.reward import Verifier, crop
from georeason.rewards import ear_reward_functions
from georeason.runs.folders import Run
from georeason.settings.combined import Settings
from georeason.settings.remotezero import SegmenterConfig
from georeason.train.method import Method

PROBES = 128
SAYS_YES, TINY_MASS = 0.9, 0.1


def is_tight(settings: Settings, number: int) -> bool:
    """The tight reward refines boxes. From the first round, its noise would slow the search for the right object."""
    return number > max(0, settings.zero_rounds - settings.tight_rounds)


def round_method(settings: Settings, number: int, first: Method | None = None) -> Method:
    """The first round's method, with the verifier and the tightness of this round. With `zero_labels`, EAR's reward."""
    method = first or remotezero_method(settings)
    if settings.zero_labels:
        return replace(method, rewards=ear_reward_functions())
    evolved = {"verifier": POLICY, "verifier_url": ""} if number > 1 and settings.zero_evolve else {}
    changes = evolved | ({} if is_tight(settings, number) else tight_settings(False))
    rewards = [r.model_copy(update=changes) if isinstance(r, VerifierReward) else r for r in method.rewards]
    return replace(method, rewards=rewards)


def round_names(runs: Sequence[Run]) -> list[str]:
    return ["start", *(f"round{number}" for number in range(1, len(runs)))]


def tight_settings(tight: bool) -> dict[str, Any]:
    """Settings for a reward that is tight or not. The paper's has no segmenter, whichever is set."""
    return {"tight_reward": tight} | ({} if tight else SegmenterConfig().model_dump())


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
