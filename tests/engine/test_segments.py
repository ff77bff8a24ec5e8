"""Attention in parts, against its definition."""

import random

import pytest
import torch
from torch.testing import assert_close

from georeason.backbones import View
from georeason.engine import Node, Tree
from georeason.engine.pack import pack
from georeason.kernels.segments import HIDDEN, SegmentAttention, add_part, part_attention, segments_of


def by_definition(q, k, v, sees, scale):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    return (scale * q @ k.mT).masked_fill(~sees, -torch.inf).softmax(-1) @ v


def random_pack(rng, longest):
    leaves = []
    for _ in range(rng.randint(1, 3)):
        image = torch.zeros(rng.randint(1, longest), dtype=torch.long)
        tree = Tree([7] * rng.randint(0, 3), View(image, torch.arange(len(image))[None], image, (1, 1), (1, 1)))
        for _ in range(rng.randint(1, 5)):
            start = Node(tree, rng.randrange(-1, len(tree.tokens)))
            leaves.append(start.extend(rng.choices(range(3), k=rng.randint(1, longest // 4))).leaf)
    return pack(leaves)


@pytest.mark.parametrize("seed", range(40))
def test_any_queries_of_any_trees_get_the_outputs_and_gradients_of_a_mask(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    packed = random_pack(rng, 20 if seed % 10 else 700)  # the kernel takes 512 keys at a time
    places, kv_heads, share = torch.arange(len(packed.tokens)), rng.choice([1, 2, 4]), rng.choice([0.1, 0.9, 1])
    queries = places[(torch.rand(len(places), generator=generator) < share) | (places == places[-1])]
    shapes = (len(queries), 4), (len(places), kv_heads), (len(places), kv_heads)
    inputs = [torch.randn(1, *shape, 8, generator=generator).transpose(1, 2).requires_grad_() for shape in shapes]
    ours = SegmentAttention(segments_of(packed.ends, queries))(0, *inputs, 0.7)
    plain = by_definition(*inputs, packed.sees(queries[:, None], places), 0.7).transpose(1, 2)
    assert_close(ours, plain)
    for loss in (torch.sum, lambda output: output.sin().sum()):  # the first one's gradient has strides of zero
        found, expected = (torch.autograd.grad(loss(x), inputs, retain_graph=True) for x in (ours, plain))
        assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("hidden", [0, 3, 5])
def test_two_parts_make_the_whole_even_if_one_is_all_hidden(hidden):
    q, k, v = torch.randn(3, 2, 2, 9, 8, generator=torch.Generator().manual_seed(0))
    sees = torch.arange(9) >= hidden
    bias = torch.where(sees, 0.0, HIDDEN)[None, None, None]
    first, second = (part_attention(q, k[:, :, at], v[:, :, at], bias[..., at], 0.3) for at in (slice(5), slice(5, 9)))
    assert_close(add_part(*second, *first), by_definition(q, k, v, sees, 0.3))
