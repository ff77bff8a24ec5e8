"""The KV cache of `grow`: a tree's trunk is stored once, however many rows read it."""

from collections import Counter
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from georeason.backbones import Backbone
from georeason.engine.attention import run
from georeason.engine.kv_cache import KVCache
from georeason.engine.pack import Pack
from georeason.engine.recurrent import next_tokens
from georeason.engine.tree import Node
from georeason.kernels.segments import HIDDEN, add_part, part_attention

ROOM = 32  # decoded tokens are given room this many at a time


class DecodeCache:
    """Keys and values in two parts: `trunk`, what all rows of a tree see, and `tail`, the rest of a row's path.

    So a row's work does not grow with its tree.
    Both are in fp32, because a GPU takes their scores by plain products, which bf16 would round.
    """

    def __init__(self, pack: Pack, starts: Sequence[Node], kv_cache: KVCache, backbone: Backbone, most: int) -> None:
        """`kv_cache` has just read the pack. Rows may fork, until there are `most`."""
        device, self.windows, self.states = backbone.device, backbone.windows, dict(kv_cache.states)
        numbers = {tree: number for number, tree in enumerate(pack.spans)}
        spans = pad_sequence(list(pack.spans.values()), batch_first=True, padding_value=-1)  # [trees, span]
        self.device, self.trees = device, [numbers[start.tree] for start in starts]
        keys = spans[self.trees]
        seen = (keys >= 0) & pack.sees(pack.places[:, None], keys)
        trunks = torch.zeros_like(spans).index_add_(0, torch.tensor(self.trees), (~seen).long()) == 0
        trunk, self.bias = _compacted(spans, trunks, device)
        tail, self.tail_bias = _compacted(keys, seen & ~trunks[self.trees], device)
        self.used = tail.shape[1]
        if self.windows:  # the position of each key that a row reads
            self.positions = pack.positions[0].to(device)[torch.cat([trunk[self.trees], tail], dim=1)]

        def taken(places: Tensor) -> dict[int, list[Tensor]]:
            return {
                layer: [x[0][:, places].transpose(0, 1).float().contiguous() for [x] in pair]
                for layer, pair in kv_cache.layers.items()
            }

        self.trunk, self.tail = taken(trunk), taken(tail)  # by layer: [trees or rows, kv heads, tokens, dim]
        self._latest: dict[int, tuple[Tensor, Tensor]] = {}
        self._biases: dict[int | None, tuple[Tensor | None, Tensor | None]] = {}  # of this step, by window
        self.room, self.capacity = self.used, most  # the tails' space for tokens, and for rows
        self.places = list(range(len(starts)))  # where each of the caller's rows lies here
        self.held = len(numbers)
        self._assign_slots()

    @torch.inference_mode()  # its operations are so small that autograd's bookkeeping would show
    def step(self, backbone: Backbone, rows: list[int], tokens: Tensor, positions: Tensor) -> Tensor:
        """The hidden states after a token in each of these rows. One that forks is named twice."""
        origins = [self.places[row] for row in rows]
        self.places = _staying(origins) if self.used < self.room else list(range(len(rows)))
        order = sorted(range(len(rows)), key=self.places.__getitem__)
        origins, tokens, positions = [origins[row] for row in order], tokens[order], positions[:, order]
        self._back = torch.tensor(self.places, device=self.device)
        self._advance(origins)
        if self.windows:
            self.positions = torch.cat([self.positions[origins], positions.T.to(self.device)], dim=1)
        hidden = run(backbone, tokens, positions, [], self.decode, next_tokens(self.states) if self.states else None)
        return hidden.index_select(0, self._back)

    def latest(self) -> dict[int, list[Tensor]]:
        """The last step's keys and values by layer, shaped as the model gives them."""
        return {layer: [x.index_select(2, self._back) for x in pair] for layer, pair in self._latest.items()}

    def _advance(self, rows: list[int]) -> None:
        """Give each place the contents of the one that `rows` names for it."""
        moved, used = rows != list(range(len(self.trees))), self.used
        index = torch.tensor(rows, device=self.device)
        if used == self.room:
            self.room = used + ROOM
            for layer, pair in self.tail.items():
                self.tail[layer] = [x.new_empty(self.capacity, x.shape[1], self.room, x.shape[3]) for x in pair]
                for old, new in zip(pair, self.tail[layer], strict=True):
                    new[: len(rows), :, :used] = old[index, :, :used]
        elif changed := [(place, row) for place, row in enumerate(rows) if place != row]:
            targets, sources = torch.tensor(changed, device=self.device).T.contiguous()
            for x in (x for pair in self.tail.values() for x in pair):
                x[targets, :, :used] = x[sources, :, :used]
        if moved:
            self.trees = [self.trees[row] for row in rows]
            self.states = {layer: state[index] for layer, state in self.states.items()}
            self._drop_finished_trees()
            self._assign_slots()
        self.tail_bias = None if self.tail_bias is None else F.pad(self.tail_bias[index], (0, 1))
        self.used += 1
        self._biases = {None: (self.bias, self.tail_bias)}

    def decode(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Attention for one new token per row."""
        self._latest[layer] = k, v
        trunk_k, trunk_v = self.trunk[layer]
        tail_k, tail_v = (x[: len(self.trees), :, : self.used] for x in self.tail[layer])
        tail_k[:, :, -1], tail_v[:, :, -1] = k[0].transpose(0, 1), v[0].transpose(0, 1)
        queries = q[0].transpose(0, 1).float().unflatten(1, (k.shape[1], -1))  # [rows, kv heads, group, dim]
        if (window := self.windows.get(layer)) and window not in self._biases:
            self._biases[window] = self._window_biases(window, *queries.shape[1:3])
        trunk_bias, tail_bias = self._biases[window]
        on_trunk = part_attention(self._by_tree(queries), trunk_k, trunk_v, trunk_bias, scale)
        output, lse = part_attention(queries, tail_k, tail_v, tail_bias, scale)
        return add_part(output, lse, *map(self._by_row, on_trunk)).flatten(1, 2)[None].to(q.dtype)

    def _window_biases(self, window: int, kv_heads: int, group: int) -> tuple[Tensor, Tensor]:
        """For the trunk and the tail: they hide padding, and the keys that a sliding window has left behind."""
        outside = torch.where(self.positions <= self.positions[:, -1:] - window, HIDDEN, 0.0)[:, None, None]
        trunk = self._by_tree(outside[..., : -self.used].expand(-1, kv_heads, group, -1))
        pairs = (trunk, self.bias), (outside[..., -self.used :], self.tail_bias)
        trunk, tail = (bias if padding is None else bias + padding for bias, padding in pairs)
        return trunk, tail

    def _drop_finished_trees(self) -> None:
        """Once a quarter have finished, since dropping any copies the rest."""
        live = {tree: number for number, tree in enumerate(sorted(set(self.trees)))}
        if len(live) <= 0.75 * self.held:
            index = torch.tensor(list(live), device=self.device)
            self.trunk = {layer: [x[index] for x in pair] for layer, pair in self.trunk.items()}
            self.bias = None if self.bias is None else self.bias[index]
            self.trees, self.held = [live[tree] for tree in self.trees], len(live)

    def _assign_slots(self) -> None:
        taken, slots = Counter[int](), []
        for tree in self.trees:
            slots.append(taken[tree])
            taken[tree] += 1
        self.slots_per_tree = max(taken.values())
        self.row_trees, self.row_slots = torch.tensor([self.trees, slots], device=self.device)
        self.slotted = self.trees == [tree for tree in range(self.held) for _ in range(self.slots_per_tree)]

    def _by_tree(self, rows: Tensor) -> Tensor:
        """From `[rows, kv heads, group, dim]` to `[trees, kv heads, slots * group, dim]`, so a trunk is read once."""
        if self.slotted:  # every tree has as many rows, in order, so nothing need be moved
            return rows.unflatten(0, (self.held, -1)).transpose(1, 2).flatten(2, 3)
        slotted = rows.new_zeros(self.held, rows.shape[1], self.slots_per_tree, *rows.shape[2:])
        slotted[self.row_trees, :, self.row_slots] = rows
        return slotted.flatten(2, 3)

    def _by_row(self, trees: Tensor) -> Tensor:
        """The reverse."""
        slotted = trees.unflatten(2, (self.slots_per_tree, -1))
        return slotted.transpose(1, 2).flatten(0, 1) if self.slotted else slotted[self.row_trees, :, self.row_slots]


def _staying(origins: list[int]) -> list[int]:
    """A place for each row, without gaps: that of its origin if possible, since moving a row copies its tail."""
    heirs = {origin: row for row, origin in enumerate(origins) if origin < len(origins)}
    free = (place for place in range(len(origins)) if place not in heirs)
    return [origin if heirs.get(origin) == row else next(free) for row, origin in enumerate(origins)]


def _compacted(places: Tensor, kept: Tensor, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """Each row's kept places, padded to the longest; and a bias that hides the padding, if there is any."""
    kept, order = (x[:, : int(kept.sum(1).max())] for x in kept.sort(dim=1, descending=True, stable=True))
    bias = None if kept.all() else torch.where(kept, 0.0, HIDDEN).to(device)[:, None, None]
    return places.gather(1, order).to(device), bias
