"""Rejection sampling: the answer that a reward likes best in each group becomes a label to fine-tune on.

Not in the paper, which updates by GRPO. GRPO uses a verdict once; here it is learnt for several epochs.
"""

import math
from collections.abc import Sequence
from functools import partial

from transformers import TrainerState

from georeason.data.answers import Entity, boxes_of
from georeason.data.boxes import intersection, is_valid, rounded, whole
from georeason.data.examples import Example
from georeason.data.images import image_size
from georeason.engine import Sampling
from georeason.engine.policy import Policy
from georeason.settings.remotezero import BestAnswersConfig
from georeason.support import distributed
from georeason.support.batching import batches
from georeason.support.errors import InputError
from georeason.support.progress import Progress
from georeason.train.experience import rewarded
from georeason.train.method import Method

QUERIES_AT_ONCE = 16


def best_of_groups(
    policy: Policy, examples: Sequence[Example], method: Method, config: BestAnswersConfig
) -> list[Example]:
    """The examples with their best sample's subject as the label, and its `reward`. `method` is bound already."""
    share = distributed.share([without_labels(example) for example in examples])
    progress, found = Progress("Sampling", len(share)), list[Example]()
    for batch in batches(share, QUERIES_AT_ONCE):
        found += policy.in_batches(batch, getattr(method.explore, "leaves", 1), partial(_best, policy, method, config))
        progress.advance(len(batch))
    if not (found := sorted(distributed.gathered(found), key=lambda example: example.id)):
        raise InputError(
            f"No box for any of {len(examples):,} queries earned more than zero_least_reward="
            f"{config.zero_least_reward}. Lower that, or choose a model that draws boxes, or another verifier."
        )
    print(f"{len(found):,} of {len(examples):,} queries got a box to learn from.", flush=True)
    return found


def without_labels(example: Example) -> Example:
    return example.model_copy(update={"entities": [], "mask_rle": None, "think": None})


def _best(policy: Policy, method: Method, config: BestAnswersConfig, examples: Sequence[Example]) -> list[Example]:
    sampling = Sampling(policy.max_new_tokens, config.grpo_temperature)
    paths = method.explore(policy.backbone, policy.ask(examples), sampling, [(config.seed, e.id) for e in examples])
    found = []
    for group in rewarded(policy, method.rewards, list(zip(examples, paths, strict=True)), TrainerState())[0]:
        example, (reward, best) = group.example, group.totals.nan_to_num(-math.inf).max(0)
        subjects = boxes_of(policy.prediction(example, group.paths[best]).entities, "subject")
        inside = [rounded(intersection(box, whole(image_size(example.image)))) for box in subjects[:1]]
        if reward > config.zero_least_reward and inside and is_valid(inside[0]):
            label = {"entities": [Entity(role="subject", box=inside[0])], "reward": reward.item()}
            found.append(example.model_copy(update=label))
    return found
