"""`grow`: sample continuations from any nodes of a batch of trees."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from georeason.backbones import Backbone
from georeason.engine.cache import TreeCache
from georeason.engine.fixed import FixedCache
from georeason.engine.logprobs import distribution
from georeason.engine.memory import Memory
from georeason.engine.merging import merged
from georeason.engine.pack import pack
from georeason.engine.tree import Branch, Node
from georeason.files import digest

FIXED_SHAPES = ("cuda",)  # the devices that decode with them


@dataclass(frozen=True)
class Sampling:
    """All that decides how tokens are drawn. A checkpoint's generation config has no say."""

    max_new_tokens: int
    temperature: float = 1.0
    pause_after: frozenset[int] = frozenset()  # tokens that end a rollout without finishing it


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
    memory: Memory | None = None,
) -> list[Rollout]:
    """Add one continuation below each start. Repeat a start to get several.

    Each rollout's randomness comes from its own seed, so batching does not change it. Without seeds,
    or with the seed None, decoding is greedy. Rollouts that agree so far are decoded as one row.
    """
    return regrow(backbone, [Rollout.empty(start) for start in starts], sampling, seeds, memory)


@torch.no_grad()
def regrow(
    backbone: Backbone,
    stems: Sequence[Rollout],
    sampling: Sampling,
    seeds: Sequence[Hashable] | None = None,
    memory: Memory | None = None,
) -> list[Rollout]:
    """Each stem with a continuation. `max_new_tokens` counts the stem, which must be shorter."""
    device, stops = backbone.device, set(backbone.stop_tokens)
    draws = None if seeds is None else _draws(seeds, sampling.max_new_tokens).to(device)
    leaves, finished = [stem.leaf for stem in stems], [False] * len(stems)
    logprobs, entropies = [list(stem.logprobs) for stem in stems], [list(stem.entropies) for stem in stems]
    live = list(range(len(stems)))

    row_of = {tip: row for row, tip in enumerate(dict.fromkeys(leaves))}
    rows = [row_of[leaf] for leaf in leaves]  # the row of each live rollout
    packed, prefill = pack(list(row_of)), memory or Memory()
    positions = packed.positions[:, packed.places].amax(0).expand(len(packed.positions), -1)

    with _evaluating(backbone), merged(backbone, inference=True):
        hidden = prefill.read(backbone, packed)[packed.places]
        cache = (
            FixedCache(packed, leaves, prefill, device, sampling.max_new_tokens)
            if device.type in FIXED_SHAPES
            else TreeCache(packed, list(row_of), prefill, device)
        )
        del prefill
        for step in range(sampling.max_new_tokens):
            table = distribution(backbone, hidden, sampling.temperature)
            picks = _pick(table, torch.tensor(rows, device=device), None if draws is None else draws[live, step])
            tips: dict[Node, int] = {}  # the next rows
            origins, tokens, going, next_live = [], [], [], []
            for rollout, row, token, logprob, entropy in zip(live, rows, *picks, strict=True):
                tree, at = leaves[rollout]
                leaves[rollout] = leaf = Node(tree, tree.child(at, token))
                logprobs[rollout].append(logprob)
                entropies[rollout].append(entropy)
                if token in stops:
                    finished[rollout] = True
                elif token not in sampling.pause_after and len(logprobs[rollout]) < sampling.max_new_tokens:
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
            if memory:
                memory.add(list(tips), cache.latest(), hidden)

    return [
        Rollout(stem.start, leaves[i], logprobs[i], entropies[i], finished[i], inherited=len(stem.logprobs))
        for i, stem in enumerate(stems)
    ]


def _draws(seeds: Sequence[Hashable], steps: int) -> Tensor:
    """A uniform number `[rollouts, steps]` for each token that may be drawn; negative for a greedy one."""
    draws = np.full((len(seeds), steps), -1, dtype=np.float32)
    for row, seed in zip(draws, seeds, strict=True):
        if seed is not None:
            np.random.default_rng(int(digest(seed), 16)).random(dtype=np.float32, out=row)
    return torch.from_numpy(draws)


def _pick(table: Tensor, rows: Tensor, draws: Tensor | None) -> tuple[list[int], list[float], list[float]]:
    """For each rollout: its next token, that token's log-probability, and its row's entropy."""
    probabilities = table.exp()
    entropies = -(probabilities * table).nansum(-1)  # a masked token gives 0 * -inf
    if draws is None:
        tokens = table.argmax(-1)[rows]
    else:
        cumulative = probabilities.cumsum(-1)[rows]
        tokens = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)[:, 0]
        tokens = tokens.clamp(max=table.shape[1] - 1)
        # A GPU's running sum can round upwards at a masked token.
        if (greedy := (draws < 0) | table[rows, tokens].isinf()).any():
            tokens = torch.where(greedy, table.argmax(-1)[rows], tokens)
    return tokens.tolist(), table[rows, tokens].tolist(), entropies[rows].tolist()


@contextmanager
def _evaluating(backbone: Backbone) -> Iterator[None]:
    training = backbone.model.training
    backbone.model.eval()
    try:
        yield
    finally:
        backbone.model.train(training)
