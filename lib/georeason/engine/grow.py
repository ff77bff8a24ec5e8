"""`grow`: sample continuations from any nodes of a batch of trees."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from georeason.backbones import Backbone
from georeason.engine.attention import run
from georeason.engine.cache import TreeCache
from georeason.engine.logprobs import distribution
from georeason.engine.pack import pack
from georeason.engine.tree import Branch, Node
from georeason.files import digest


@dataclass(frozen=True)
class Sampling:
    """All that decides how tokens are drawn. A checkpoint's generation config has no say."""

    max_new_tokens: int
    temperature: float = 1.0


@dataclass(frozen=True)
class Rollout(Branch):
    logprobs: list[float]
    entropies: list[float]  # of the distribution that each token was drawn from
    finished: bool  # False if it ran into `max_new_tokens`


@torch.no_grad()
def grow(
    backbone: Backbone, starts: Sequence[Node], sampling: Sampling, seeds: Sequence[Hashable] | None = None
) -> list[Rollout]:
    """Add one continuation below each start. Repeat a start to get several.

    Each rollout's randomness comes from its own seed, so batching does not change it.
    Without seeds, decoding is greedy. Rollouts that agree so far are decoded as one row.
    """
    device, stops = backbone.device, set(backbone.stop_tokens)
    draws = None if seeds is None else _draws(seeds, sampling.max_new_tokens).to(device)
    leaves = list(starts)
    logprobs: list[list[float]] = [[] for _ in starts]
    entropies: list[list[float]] = [[] for _ in starts]
    live = list(range(len(starts)))

    tips = list(dict.fromkeys(starts))
    row_of = {tip: row for row, tip in enumerate(tips)}
    rows = [row_of[start] for start in starts]  # the row of each live rollout
    packed = pack(tips)
    cache = TreeCache(packed, tips, device)
    positions = packed.positions[:, packed.places].amax(0).expand(len(packed.positions), -1)

    with _evaluating(backbone):
        hidden = run(backbone, packed.tokens, packed.positions, packed.features, cache.prefill)[packed.places]
        for step in range(sampling.max_new_tokens):
            table = distribution(backbone, hidden, sampling.temperature)
            picks = _pick(table, torch.tensor(rows, device=device), None if draws is None else draws[live, step])
            next_rows: dict[tuple[int, int], int] = {}
            going, next_live = [], []
            for rollout, row, token, logprob, entropy in zip(live, rows, *picks, strict=True):
                tree, at = leaves[rollout]
                leaves[rollout] = Node(tree, tree.child(at, token))
                logprobs[rollout].append(logprob)
                entropies[rollout].append(entropy)
                if token not in stops:
                    next_live.append(rollout)
                    going.append(next_rows.setdefault((row, token), len(next_rows)))
            live, rows = next_live, going
            if not live or step + 1 == sampling.max_new_tokens:
                break
            origins, tokens = map(list, zip(*next_rows, strict=True))
            cache.keep(origins)
            positions = positions[:, origins] + 1
            hidden = run(backbone, torch.tensor(tokens), positions, [], cache.decode)

    cut = set(live)
    return [Rollout(starts[i], leaves[i], logprobs[i], entropies[i], i not in cut) for i in range(len(starts))]


def _draws(seeds: Sequence[Hashable], steps: int) -> Tensor:
    """A uniform number `[rollouts, steps]` for each token that may be drawn."""
    streams = (np.random.default_rng(int(digest(seed), 16)) for seed in seeds)
    return torch.from_numpy(np.stack([stream.random(steps, dtype=np.float32) for stream in streams]))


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
        if (masked := table[rows, tokens].isinf()).any():  # a GPU's running sum can round upwards at a zero
            tokens = torch.where(masked, table.argmax(-1)[rows], tokens)
    return tokens.tolist(), table[rows, tokens].tolist(), entropies[rows].tolist()


@contextmanager
def _evaluating(backbone: Backbone) -> Iterator[None]:
    training = backbone.model.training
    backbone.model.eval()
    try:
        yield
    finally:
        backbone.model.train(training)
