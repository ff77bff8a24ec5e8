"""`grow`: sample continuations from any nodes of a batch of trees."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from georeason.backbones import Backbone
from georeason.engine.decode_cache import DecodeCache
from georeason.engine.kv_cache import KVCache
from georeason.engine.logprobs import distribution
from georeason.engine.pack import pack
from georeason.engine.pooled import decode_in_pool
from georeason.engine.sampling import Continuation, Sampling, pick, uniform_draws
from georeason.engine.tree import Branch, Node
from georeason.kernels.fused import fused_layers
from georeason.kernels.merging import merged


@dataclass(frozen=True)
class Rollout(Branch):
    logprobs: list[float]
    entropies: list[float]  # of the distribution that each token was drawn from
    finished: bool  # False if it paused, or ran into `max_new_tokens`
    inherited: int = 0  # of its tokens, those that were there before it was grown

    @classmethod
    def empty(cls, start: Node) -> "Rollout":
        return cls(start, start, [], [], False)

    @property
    def sampled(self) -> int:
        return len(self.logprobs) - self.inherited

    def before(self, index: int) -> "Rollout":
        """Its tokens before this one: a stem to grow again from."""
        return Rollout(self.start, self.nodes[index].parent, self.logprobs[:index], self.entropies[:index], False)


def grow(
    backbone: Backbone,
    starts: Sequence[Node],
    sampling: Sampling,
    seeds: Sequence[Hashable] | None = None,
    kv_cache: KVCache | None = None,
) -> list[Rollout]:
    """Add one continuation below each start. Repeat a start to get several.

    Each rollout's randomness comes from its own seed, so batching does not change it. Without seeds,
    or with the seed None, decoding is greedy.
    """
    return regrow(backbone, [Rollout.empty(start) for start in starts], sampling, seeds, kv_cache)


@torch.no_grad()
def regrow(
    backbone: Backbone,
    stems: Sequence[Rollout],
    sampling: Sampling,
    seeds: Sequence[Hashable] | None = None,
    kv_cache: KVCache | None = None,
) -> list[Rollout]:
    """Each stem with a continuation. `max_new_tokens` counts the stem, which must be shorter."""
    starts, rooms = [stem.leaf for stem in stems], [sampling.max_new_tokens - len(stem.logprobs) for stem in stems]
    draws = uniform_draws([None] * len(stems) if seeds is None else seeds, sampling.max_new_tokens)
    with _evaluating(backbone), merged(backbone, inference=True):
        if layers := fused_layers(backbone, decoding=True):
            grown = decode_in_pool(backbone, layers, starts, rooms, sampling, draws, kv_cache)
        else:
            grown = _decode(backbone, starts, rooms, sampling, None if seeds is None else draws, kv_cache)
    stops = set(backbone.stop_tokens)
    return [
        Rollout(
            stem.start,
            leaf,
            stem.logprobs + logprobs,
            stem.entropies + entropies,
            finished=leaf.tree.tokens[leaf.at] in stops,
            inherited=len(stem.logprobs),
        )
        for stem, (leaf, logprobs, entropies) in zip(stems, grown, strict=True)
    ]


def _decode(
    backbone: Backbone,
    starts: Sequence[Node],
    rooms: Sequence[int],
    sampling: Sampling,
    draws: Tensor | None,
    kv_cache: KVCache | None,
) -> list[Continuation]:
    """Made for a CPU, where a step costs its rows: rollouts that agree so far are one row, and those that end leave."""
    device, last_tokens = backbone.device, {*backbone.stop_tokens, *sampling.pause_after}
    leaves, live = list(starts), list(range(len(starts)))
    logprobs, entropies = ([list[float]() for _ in starts] for _ in range(2))

    row_of = {tip: row for row, tip in enumerate(dict.fromkeys(leaves))}
    rows = [row_of[leaf] for leaf in leaves]  # the row of each live rollout
    packed, prefill = pack(list(row_of)), kv_cache or KVCache()
    positions = packed.positions[:, packed.places].amax(0).expand(len(packed.positions), -1)
    hidden = prefill.read(backbone, packed, starts_rows=True)[packed.places]
    cache = DecodeCache(packed, list(row_of), prefill, backbone, len(starts))
    del prefill

    for step in range(max(rooms)):
        table = distribution(backbone, hidden, sampling.temperature)
        picks = pick(table, None if draws is None else draws[live, step].to(device), torch.tensor(rows, device=device))
        tips: dict[Node, int] = {}  # the next rows
        origins, tokens, going, next_live = [], [], [], []
        for rollout, row, token, logprob, entropy in zip(live, rows, *map(Tensor.tolist, picks), strict=True):
            tree, at = leaves[rollout]
            leaves[rollout] = leaf = Node(tree, tree.child(at, token))
            logprobs[rollout].append(logprob)
            entropies[rollout].append(entropy)
            if token not in last_tokens and step + 1 < rooms[rollout]:
                if leaf not in tips:
                    tips[leaf] = len(tips)
                    origins.append(row)
                    tokens.append(token)
                next_live.append(rollout)
                going.append(tips[leaf])
        live, rows = next_live, going
        if not live:
            break
        positions = positions[:, origins] + 1
        hidden = cache.step(backbone, origins, torch.tensor(tokens), positions)
        if kv_cache:
            kv_cache.add(list(tips), cache.latest(), hidden)
    return list(map(Continuation, leaves, logprobs, entropies))


@contextmanager
def _evaluating(backbone: Backbone) -> Iterator[None]:
    training = backbone.model.training
    backbone.model.eval()
    try:
        yield
    finally:
        backbone.model.train(training)
