"""Trees laid end to end as one sequence, depth first.

In that order a token's descendants follow it without a gap. So one number per token, where its
descendants end, gives the whole ancestors-only mask: token i sees token j when j <= i < ends[j].
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

import torch
from torch import Tensor

from georeason.engine.tree import ROOT, Node, Tree


@dataclass(frozen=True)
class Pack:
    tokens: Tensor  # [length]
    positions: Tensor  # [axes, length]
    ends: Tensor  # [length]
    places: Tensor  # where each requested node lies
    spans: dict[Tree, Tensor]  # the places of each tree's tokens, its prefix included
    nodes: dict[Tree, dict[int, int]]  # the place of each node that is packed

    def names(self) -> list[Hashable]:
        """For each token, a name that it has in every pack."""
        names: list[Hashable] = [None] * len(self.tokens)
        for tree, span in self.spans.items():
            places, prefix = span.tolist(), len(tree.prefix)
            stem = [*_prefix_names(tree.prefix), *((tree, "image", i) for i in range(len(tree.view.tokens)))]
            for place, name in zip(places[: prefix + len(tree.view.tokens)], stem, strict=True):
                names[place] = name
            for at, place in self.nodes[tree].items():
                if at != ROOT:
                    names[place] = tree, at
        return names

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        return (keys <= queries) & (queries < self.ends[keys])


def pack(nodes: Sequence[Node]) -> Pack:
    """Pack these nodes and their ancestors, and nothing else. A prefix common to all trees is packed once."""
    kept: dict[Tree, set[int]] = {}
    for tree, at in nodes:
        chain = kept.setdefault(tree, set())
        while at != ROOT and at not in chain:
            chain.add(at)
            at = tree.parents[at]
    alike = takewhile(lambda column: len(set(column)) == 1, zip(*(tree.prefix for tree in kept), strict=False))
    common = [column[0] for column in alike]
    axes = len(nodes[0].tree.view.positions)

    def text_positions(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long).expand(axes, -1)

    tokens, ends, positions = list(common), [0] * len(common), [text_positions(range(len(common)))]
    places, spans = {}, {}
    for tree, chain in kept.items():
        first, prefix = len(tokens), len(tree.prefix)
        stem = [*tree.prefix[len(common) :], *tree.view.tokens.tolist()]
        end = first + len(stem) + len(chain)
        tokens += stem + [0] * len(chain)
        ends += [end] * (end - first)
        places[tree], sizes, depths = _depth_first(tree, sorted(chain), first + len(stem))
        after_image = prefix + int(tree.view.positions.max())
        below = [0] * len(chain)
        for at in chain:
            place = places[tree][at]
            tokens[place], ends[place] = tree.tokens[at], place + sizes[at]
            below[place - first - len(stem)] = after_image + depths[at]
        positions += [text_positions(range(len(common), prefix)), tree.view.positions + prefix, text_positions(below)]
        spans[tree] = torch.cat([torch.arange(len(common)), torch.arange(first, end)])
    ends[: len(common)] = [len(tokens)] * len(common)
    return Pack(
        torch.tensor(tokens),
        torch.cat(positions, dim=1),
        torch.tensor(ends),
        torch.tensor([places[tree][at] for tree, at in nodes]),
        spans,
        places,
    )


@lru_cache(maxsize=8)
def _prefix_names(prefix: tuple[int, ...]) -> list[Hashable]:
    return [repr(prefix[:end]) for end in range(1, len(prefix) + 1)]


def _depth_first(tree: Tree, chain: list[int], first: int) -> tuple[dict[int, int], dict[int, int], dict[int, int]]:
    """Each node's place, the size of its subtree, and its depth."""
    sizes = dict.fromkeys([ROOT, *chain], 1)
    for at in reversed(chain):
        sizes[tree.parents[at]] += sizes[at]
    places, free, depths = {ROOT: first - 1}, {ROOT: first}, {ROOT: 0}
    for at in chain:
        parent = tree.parents[at]
        places[at], depths[at] = free[parent], depths[parent] + 1
        free[at] = places[at] + 1
        free[parent] += sizes[at]
    return places, sizes, depths
