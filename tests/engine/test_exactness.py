"""`score` and `grow` against the unmodified model run on one sequence at a time."""

import random

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import (
    SIZES,
    gradients,
    noise,
    plain_distributions,
    plain_inputs,
    plain_logprobs,
    randomise_adapter,
    relative_error,
    tiny_backbone,
)
from torch.testing import assert_close

from georeason.engine import Branch, Node, Sampling, Tree, attention, grow, logprobs, micro_batches, score
from georeason.engine.pack import pack
from georeason.kernels import lean, merging, products
from georeason.train.adapters import new_adapter

pytestmark = pytest.mark.slow

TOLERANCE = {"atol": 1e-4, "rtol": 0}


def random_forest(backbone, seed):
    """Trees of any depth under images of mixed sizes, with leads that are partly shared."""
    rng, images, branches = random.Random(seed), {}, []
    for number, size in enumerate(SIZES):
        image = noise(size, number)
        tree = Tree([7, 8, *rng.choices(range(9, 11), k=rng.randint(0, 3))], backbone.see([image])[0])
        images[tree] = image
        for _ in range(rng.randint(1, 6)):
            start = Node(tree, rng.randrange(-1, len(tree.tokens)))
            branches.append(start.extend(rng.choices(range(1, 5), k=rng.randint(1, 12))))
        branches.append(Branch(tree.root, branches[-1].leaf))
    rng.shuffle(branches)
    return images, branches


@pytest.mark.parametrize(("seed", "block"), [(0, 256), (1, 7), (2, 16)])
def test_score_equals_plain_forward_passes(backbone, seed, block, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK", block)
    images, branches = random_forest(backbone, seed)
    expected = [plain_logprobs(backbone, images[b.leaf.tree], b, 0.7) for b in branches]
    assert_close(score(backbone, branches, 0.7), expected, **TOLERANCE)


@pytest.mark.parametrize(("checkpointing", "large"), [(False, False), (True, False), (False, True)])
def test_score_has_the_gradients_of_plain_forward_passes(backbone, checkpointing, large, monkeypatch):
    if large:  # the adapter is not merged, and each MLP works in parts, and attention in segments
        monkeypatch.setattr(attention, "LONG_SEGMENT", 0)
        monkeypatch.setattr(merging, "MAX_BYTES", 0)
        monkeypatch.setattr(lean, "PART_BYTES", 0)
        monkeypatch.setattr(lean, "LEAST_ROWS", 23)
    monkeypatch.setattr(attention, "BLOCK", 16)
    monkeypatch.setattr(logprobs, "CHUNK", 2000)
    monkeypatch.setattr(logprobs, "LEAST_ROWS", 1)
    adapter = new_adapter(backbone, rank=4, alpha=8)
    randomise_adapter(adapter)
    images, branches = random_forest(backbone, 3)
    sum(i * plain_logprobs(backbone, images[b.leaf.tree], b, 0.7).sum() for i, b in enumerate(branches)).backward()
    expected = gradients(adapter)
    adapter.zero_grad()
    if checkpointing:
        adapter.train().activation_checkpointing_enable()
    sum(i * values.sum() for i, values in enumerate(score(backbone, branches, 0.7))).backward()
    assert relative_error(gradients(adapter), expected) < 1e-4


@pytest.mark.parametrize("seed", range(3))
def test_grow_from_any_node_equals_plain_forward_passes(backbone, seed):
    backbone.stop_tokens = list(range(20, 50))  # rollouts end at uneven lengths
    images, branches = random_forest(backbone, seed)
    starts = [node for branch in branches for node in (branch.start, branch.leaf)]
    for depth in range(2):
        rollouts = grow(backbone, starts, Sampling(10, 0.7), [(depth, i) for i in range(len(starts))])
        assert len({len(rollout.nodes) for rollout in rollouts}) > 2
        for rollout in rollouts:
            table = plain_distributions(backbone, images[rollout.leaf.tree], rollout, 0.7)
            assert_close(torch.tensor(rollout.logprobs), table[range(len(table)), rollout.tokens], **TOLERANCE)
            entropies = torch.distributions.Categorical(logits=table).entropy()
            assert_close(torch.tensor(rollout.entropies), entropies, **TOLERANCE)
            assert rollout.finished == (rollout.tokens[-1] in backbone.stop_tokens)
        starts = [rollout.nodes[len(rollout.nodes) // 2] for rollout in rollouts[:8]]


@pytest.mark.parametrize("adapter", ["merged", "merged and packed", "apart", None])
def test_grow_with_each_kind_of_product_equals_plain_forward_passes(backbone, adapter, monkeypatch):
    if adapter != "merged":  # as in a large model
        monkeypatch.setattr(products, "LARGE", 0)
        monkeypatch.setattr(products, "MOST_PACKED", 2**23 if adapter else 0)
        monkeypatch.setattr(attention, "LONG_SEGMENT", 0)
    if adapter == "apart":
        monkeypatch.setattr(merging, "MAX_BYTES", 0)
    if adapter:
        randomise_adapter(new_adapter(backbone, rank=4, alpha=8))
    images, branches = random_forest(backbone, 0)
    for rollout in grow(backbone, [branch.leaf for branch in branches[:4]], Sampling(6), range(4)):
        expected = plain_logprobs(backbone, images[rollout.leaf.tree], rollout)
        assert_close(torch.tensor(rollout.logprobs), expected, **TOLERANCE)


def test_an_adapter_on_the_head_is_not_skipped():
    backbone = tiny_backbone("qwen2_5_vl")
    randomise_adapter(get_peft_model(backbone.model, LoraConfig(r=4, target_modules=["lm_head"])))
    images, branches = random_forest(backbone, 0)
    [rollout] = grow(backbone, [branches[0].leaf], Sampling(6), [0])
    expected = plain_logprobs(backbone, images[rollout.leaf.tree], rollout)
    assert_close(torch.tensor(rollout.logprobs), expected, **TOLERANCE)


def test_greedy_grow_equals_generate(backbone):
    images, branches = random_forest(backbone, 0)
    for rollout in grow(backbone, [branch.leaf for branch in branches[:6]], Sampling(12)):
        inputs = plain_inputs(backbone, images[rollout.leaf.tree], rollout.start)
        masked = backbone.masked_tokens.tolist()
        output = backbone.model.generate(**inputs, max_new_tokens=12, do_sample=False, suppress_tokens=masked)
        assert rollout.tokens == output[0, inputs["input_ids"].shape[1] :].tolist()


def test_generate_leaves_nothing_behind_that_changes_a_score(backbone):
    images, branches = random_forest(backbone, 1)
    fresh = score(backbone, branches)
    backbone.model.generate(**plain_inputs(backbone, images[branches[0].leaf.tree], branches[0].leaf), max_new_tokens=3)
    assert_close(score(backbone, branches), fresh, atol=0, rtol=0)


def test_samples_do_not_depend_on_their_batch(backbone):
    starts = [branch.leaf for branch in random_forest(backbone, 2)[1]]
    together = grow(backbone, starts, Sampling(8), range(len(starts)))
    alone = [grow(backbone, [start], Sampling(8), [seed])[0] for seed, start in enumerate(starts)]
    assert [rollout.tokens for rollout in together] == [rollout.tokens for rollout in alone]


def test_samples_follow_the_distribution(backbone):
    image = noise(SIZES[0])
    start = Tree([7], backbone.see([image])[0]).root.extend([1]).leaf
    rollouts = grow(backbone, [start] * 4000, Sampling(1, 0.5), range(4000))
    expected = plain_distributions(backbone, image, rollouts[0], 0.5)[0].exp()
    seen = torch.bincount(torch.tensor([rollout.tokens[0] for rollout in rollouts]), minlength=len(expected))
    assert (seen / 4000 - expected).abs().max() < 0.025


def test_a_placeholder_is_never_sampled(backbone):
    bias = torch.zeros(backbone.head.out_features).index_fill(0, backbone.masked_tokens, 100)
    backbone.head.bias = torch.nn.Parameter(bias, requires_grad=False)
    starts = [branch.leaf for branch in random_forest(backbone, 0)[1]]
    for seeds in (None, range(len(starts))):
        drawn = {token for rollout in grow(backbone, starts, Sampling(6), seeds) for token in rollout.tokens}
        assert not drawn & set(backbone.masked_tokens.tolist())


def test_the_generation_config_has_no_say(backbone):
    backbone.model.generation_config.top_k = 1
    start = random_forest(backbone, 0)[1][0].leaf
    assert len({tuple(rollout.tokens) for rollout in grow(backbone, [start] * 8, Sampling(6), range(8))}) == 8


def test_sampling_passes_each_token_once_under_checkpointing(backbone):
    backbone.model.train().activation_checkpointing_enable()
    start, lengths = random_forest(backbone, 0)[1][0].leaf, []
    layer = backbone.model.get_decoder().layers[0]
    layer.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    grow(backbone, [start] * 4, Sampling(5))
    assert lengths == [len(pack([start]).tokens), 1, 1, 1, 1]
    assert backbone.model.training


def test_the_packed_mask_is_ancestry(backbone):
    for seed in range(20):
        nodes = list({node for branch in random_forest(backbone, seed)[1] for node in branch.nodes})
        packed = pack(nodes)
        sees = packed.sees(packed.places[:, None], packed.places).tolist()
        assert sees == [[other in Branch(node.tree.root, node).nodes for other in nodes] for node in nodes]


def test_micro_batches_hold_whole_trees_within_the_budget(backbone):
    branches = random_forest(backbone, 0)[1]
    trees = {branch.leaf.tree for branch in branches}
    for budget, count in [(1, 3), (sum(map(len, trees)) - 1, 2), (sum(map(len, trees)), 1)]:
        batches = list(micro_batches(branches, budget))
        assert len(batches) == count
        assert sorted(i for batch in batches for i in batch) == list(range(len(branches)))
        assert sum(len({branches[i].leaf.tree for i in batch}) for batch in batches) == len(trees)


def test_sampling_and_training_agree_in_bf16(backbone):
    """As on a GPU: bf16 weights under an fp32 adapter."""
    backbone.model.bfloat16()
    adapter = new_adapter(backbone, rank=4, alpha=8)
    starts = [branch.leaf for branch in random_forest(backbone, 0)[1]]
    rollouts = grow(backbone, starts, Sampling(6), range(len(starts)))
    scored = torch.cat(score(backbone, rollouts))
    assert (scored - torch.tensor([value for rollout in rollouts for value in rollout.logprobs])).abs().mean() < 0.03
    scored.sum().backward()
    assert 0 < gradients(adapter).norm() < torch.inf
