"""The GPU's way of decoding, on the CPU."""

import sys

import pytest
import torch
from support import noise_examples, randomise_adapter, tiny_backbone
from torch._dynamo.testing import CompileCounter

from georeason.engine import Memory, Sampling, fixed, grow, regrow, score
from georeason.policy import Policy
from georeason.train.lora import new_adapter


def forked_trees(policy, examples, each, length):
    """Unequal groups that part at different tokens, two questions on one image, and then forks through a memory."""
    starts = policy.ask([*examples, examples[0].model_copy(update={"query": "the other"})])
    starts = [start for number, start in enumerate(starts) for _ in range(each + number % 2)]
    memory, sampling = Memory(), Sampling(length, temperature=0.3)
    first = grow(policy.backbone, starts, sampling, range(len(starts)), memory)
    stems = [rollout.before(len(rollout.nodes) // 2) for rollout in first for _ in "ab"]
    return first + regrow(policy.backbone, stems, sampling, [-n for n in range(len(stems))], memory)


@torch.no_grad()
def assert_exact(policy, rollouts):
    for rollout, expected in zip(rollouts, score(policy.backbone, rollouts, 0.3), strict=True):
        assert rollout.logprobs == pytest.approx(expected.tolist(), abs=2e-4)


def use_fixed_shapes(monkeypatch, step):
    monkeypatch.setattr(sys.modules["georeason.engine.grow"], "FIXED_SHAPES", ("cpu",))
    monkeypatch.setattr(fixed, "_compiled", lambda: step)


def test_fixed_shapes_give_the_log_probabilities_of_score(backbone, tmp_path, monkeypatch):
    policy, examples = Policy(backbone, 12, "Find: "), noise_examples(tmp_path)
    backbone.stop_tokens = list(range(20, 40))  # so that rows finish early
    use_fixed_shapes(monkeypatch, fixed._step)
    assert_exact(policy, rollouts := forked_trees(policy, examples, 4, 12))
    assert len({len(rollout.nodes) for rollout in rollouts}) > 2


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
def test_the_step_compiles_once_and_whole(family, tmp_path, monkeypatch):
    torch.compiler.reset()
    policy, examples = Policy(tiny_backbone(family), 12, "Find: "), noise_examples(tmp_path, 4)
    adapter = new_adapter(policy.backbone, rank=4, alpha=8)
    monkeypatch.setattr("georeason.engine.merging.MAX_BYTES", 0)  # as in bf16
    sizes, counter = [(3, 4, 11), (4, 2, 7), (2, 6, 13)], CompileCounter()
    use_fixed_shapes(monkeypatch, torch.compile(fixed._step, backend=counter, fullgraph=True))
    for seed, (images, each, length) in enumerate(sizes):
        randomise_adapter(adapter, seed)
        assert_exact(policy, forked_trees(policy, examples[:images], each, length))
    assert counter.frame_count == 1
