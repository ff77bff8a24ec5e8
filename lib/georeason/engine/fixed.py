"""Decoding with shapes that never change, for a GPU: there a step costs its kernel launches, not its rows.

The step is compiled once for all sizes, and each call of `grow` records it as a CUDA graph.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count

import torch
from torch import Tensor, inf

from georeason.backbones import Backbone
from georeason.engine.attention import run
from georeason.engine.cache import Part, TreeCache
from georeason.engine.memory import Memory
from georeason.engine.pack import Pack
from georeason.engine.tree import Node


class FixedCache(TreeCache):
    """Every tree has a seat for each rollout of the largest. A finished row's seat goes on, and is ignored."""

    def __init__(self, pack: Pack, leaves: Sequence[Node], memory: Memory, device: torch.device, room: int) -> None:
        """`leaves` has a node for each rollout, and `room` is the most tokens that one may get."""
        super().__init__(pack, list(dict.fromkeys(leaves)), memory, device)
        self.width = max(Counter(leaf.tree for leaf in leaves).values())
        self.seats, self.seated = (self.row_trees * self.width + self.row_seats).tolist(), True
        self.before, own = (torch.stack([torch.stack(x) for x in part.values()]) for part in (self.shared, self.own))
        layers, _, _, heads, span, dim = self.before.shape  # the others are keys or values, and trees
        rows, bias, self.steps = self.held * self.width, self.bias, 0
        self.shared, self.own = {}, {}
        self.decoded = own.new_zeros(layers, 2, rows, heads, self.used + room, dim)
        self.bias, self.unwritten = own.new_zeros(rows, 1, 1, span), own.new_full((rows, 1, 1, self.used + room), -inf)
        self.decoded[:, :, self.seats, :, : self.used] = own
        self.bias[self.seats] = 0.0 if bias is None else bias
        self.unwritten[self.seats, ..., : self.used] = 0.0 if self.own_bias is None else self.own_bias
        self.inputs = torch.zeros(1 + len(pack.positions), rows, dtype=torch.long, device=device)  # tokens, positions
        self.graph: torch.cuda.CUDAGraph | None = None
        varying = (self.before, (2, 4)), (self.decoded, (2, 4)), (self.bias, (0, 3)), (self.unwritten, (0, 3))
        for tensor, axes in (*varying, (self.inputs, (1,))):
            torch._dynamo.maybe_mark_dynamic(tensor, list(axes))

    def step(self, backbone: Backbone, rows: list[int], tokens: Tensor, positions: Tensor) -> Tensor:
        self._reseat(rows)
        seats = torch.tensor(self.seats, device=self.device)
        self.inputs[:, seats] = torch.cat([tokens[None], positions]).to(self.device)
        if self.steps == 2 and self.device.type == "cuda":  # two plain steps have warmed up every kernel
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
                self.outputs = _compiled()(backbone, self)
        if self.graph:
            self.graph.replay()
        else:
            self.outputs = _compiled()(backbone, self)
        hidden, new = self.outputs  # [seats, width] and [layers, 2, 1, kv heads, seats, dim]
        self.decoded[..., self.used, :] = new[:, :, 0].transpose(2, 3)
        self.unwritten[..., self.used] = 0
        self.steps, self.used, self.new = self.steps + 1, self.used + 1, new[..., seats, :]
        return hidden[seats]

    def latest(self) -> dict[int, tuple[Tensor, Tensor]]:
        return {layer: (keys, values) for layer, (keys, values) in enumerate(self.new)}

    def _reseat(self, rows: list[int]) -> None:
        """A row keeps its seat. One that forks from it takes a free one of its tree, and a copy of its past."""
        sources = [self.seats[row] for row in rows]
        self.seats, taken, kept, forks = sources.copy(), set(sources), set[int](), []
        for row, seat in enumerate(sources):
            if seat in kept:
                self.seats[row] = next(free for free in count(seat - seat % self.width) if free not in taken)
                taken.add(self.seats[row])
                forks.append(row)
            kept.add(seat)
        if forks:
            old, new = ([seats[row] for row in forks] for seats in (sources, self.seats))
            assert self.bias is not None
            self.decoded[:, :, new, :, : self.used] = self.decoded[:, :, old, :, : self.used]
            self.bias[new], self.unwritten[new] = self.bias[old], self.unwritten[old]

    def _parts(self, layer: int, k: Tensor, v: Tensor) -> list[Part]:
        """Nothing is written here, so that the compiled step is a pure function."""
        keys, values = (x[0].transpose(0, 1)[:, :, None].float() for x in (k, v))
        shared, own = self.before[layer], self.decoded[layer]
        return [Part(shared[0], shared[1], self.bias), Part(own[0], own[1], self.unwritten), Part(keys, values, None)]


def _step(backbone: Backbone, fixed: FixedCache) -> tuple[Tensor, Tensor]:
    new: list[Tensor] = []

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        new.append(torch.stack([k, v]))
        return fixed.decode(layer, q, k, v, scale)

    return run(backbone, fixed.inputs[0], fixed.inputs[1:], [], attend), torch.stack(new)


@cache
def _compiled() -> Callable[[Backbone, FixedCache], tuple[Tensor, Tensor]]:
    return torch.compile(_step)
