"""Every benchmark case. The first four have the papers' shapes; the rest vary one thing each on a smaller one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from georeason.bench import grpo, search, sft, trees
from georeason.bench.workload import REAL_MODEL, Job, Workload
from georeason.train.losses import LOSSES


class Case(NamedTuple):
    peer: str
    theirs: Callable[[Job], None]
    ours: Callable[[Job], None]
    load: Workload


_GRPO = partial(Case, "trl.GRPOTrainer", grpo.theirs, grpo.ours)
_ONE, _SMALL = Workload(prompts=1), Workload(side=448, new_tokens=64, prompts=1)
_APART, _VERIFIED = "the same as separate sequences", "generate and a batched verifier"


def _with(peer: str = "trl.GRPOTrainer", **options: Any) -> Case:
    """`grpo_small`, with these options on both sides."""
    return Case(peer, partial(grpo.theirs, **options), partial(grpo.ours, **options), _SMALL)


CASES = {
    "grpo_step": _GRPO(Workload()),
    "remotezero_step": Case(
        "trl.GRPOTrainer", partial(grpo.theirs, crops=True), partial(grpo.ours, crops=True), Workload()
    ),
    "best_of_32": Case(_VERIFIED, search.their_best_of_n, search.our_best_of_n, _ONE),
    "tree_step": Case(_APART, trees.their_tree_step, trees.our_tree_step, _ONE),
    "grpo_small": _GRPO(_SMALL),
    "grpo_tiny_images": _GRPO(replace(_SMALL, side=112, new_tokens=224)),
    "grpo_short": _GRPO(replace(_SMALL, new_tokens=16)),
    "grpo_uneven": _GRPO(replace(_SMALL, new_tokens=192, uneven=True)),
    "grpo_warm": _GRPO(replace(_SMALL, warm=True)),
    "grpo_qwen3_vl": _GRPO(replace(_SMALL, model="narrow-qwen3-vl")),
    "grpo_smolvlm": _GRPO(replace(_SMALL, model="narrow-smolvlm")),
    **{f"loss_{loss}": _with(grpo_loss=loss, grpo_updates=2) for loss in LOSSES},
    "grpo_batch_scaling": _with(grpo_scaling="batch"),
    "grpo_async_reward": _with(reward=grpo.asynchronous_reward),
    "grpo_resampling": _with("trl.GRPOTrainer, generating twice", grpo_resamples=1),
    **{f"grpo_trains_{part}": _GRPO(replace(_SMALL, trains=part)) for part in ("projector", "tower", "all")},
    "grpo_4bit": _GRPO(replace(_SMALL, load_in_4bit=True)),
    "grpo_two_images": _GRPO(replace(_SMALL, images=2)),
    "grpo_qwen3_5": _GRPO(replace(_SMALL, model="narrow-qwen3.5")),
    "grpo_gemma3": _GRPO(replace(_SMALL, model="narrow-gemma3")),
    "grpo_real": _GRPO(replace(_ONE, model=REAL_MODEL, side=512, new_tokens=32)),
    "sft_epoch": Case("trl.SFTTrainer", sft.theirs, sft.ours, replace(_SMALL, prompts=16)),
    "greedy_eval": Case("batched generate", search.their_greedy, search.our_greedy, replace(_SMALL, prompts=16)),
    "process_data": Case("generate", trees.their_process_data, trees.our_process_data, _SMALL),
    "prm_step": Case(_APART, trees.their_prm_step, trees.our_prm_step, replace(_SMALL, prompts=2)),
    "beam_search": Case(_VERIFIED, search.their_beam, search.our_beam, _SMALL),
}
