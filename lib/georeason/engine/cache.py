"""The KV cache of `grow`: what a tree held before growing is stored once, however many rows read it."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from georeason.engine.attention import PackedAttention
from georeason.engine.pack import Pack
from georeason.engine.tree import Node


class TreeCache:
    """Keys and values in two parts: `shared`, one per tree, and `own`, one per row being decoded.

    Both are in fp32, because attention scores are taken by plain products, which bf16 would round.
    """

    def __init__(self, pack: Pack, starts: Sequence[Node], device: torch.device) -> None:
        self.device, self.packed = device, PackedAttention(pack, device)
        numbers = {tree: number for number, tree in enumerate(pack.spans)}
        spans = pad_sequence(list(pack.spans.values()), batch_first=True, padding_value=-1)  # [trees, span]
        self.trees = [numbers[start.tree] for start in starts]
        keys = spans[self.trees]
        self.hidden = ((keys < 0) | ~pack.sees(pack.places[:, None], keys)).to(device)  # [rows, span]
        self.spans = spans.to(device)
        self.shared: dict[int, list[Tensor]] = {}  # by layer: [trees, kv heads, span, dim]
        self.own: dict[int, list[Tensor]] = {}  # by layer: [rows, kv heads, steps, dim]
        self._seat_rows()

    def prefill(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        self.shared[layer] = [x[0][:, self.spans].transpose(0, 1).float().contiguous() for x in (k, v)]
        self.own[layer] = [x.new_empty(len(self.trees), x.shape[1], 0, x.shape[3]) for x in self.shared[layer]]
        return self.packed(layer, q, k, v, scale)

    def keep(self, rows: list[int]) -> None:
        """Go on with these rows: finished ones are left out, and one that forks is named twice."""
        if rows != list(range(len(self.trees))):
            index = torch.tensor(rows, device=self.device)
            for layer, pair in self.own.items():
                self.own[layer] = [x.index_select(0, index) for x in pair]
            self.trees, self.hidden = [self.trees[row] for row in rows], self.hidden[index]
            self._seat_rows()

    def decode(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Attention for one new token per row."""
        new = (x.transpose(0, 2).float() for x in (k, v))
        own_k, own_v = self.own[layer] = [torch.cat(pair, dim=2) for pair in zip(self.own[layer], new, strict=True)]
        shared_k, shared_v = self.shared[layer]
        queries = (q[0].transpose(0, 1).float() * scale).unflatten(1, (k.shape[1], -1))  # [rows, kv heads, group, dim]
        on_shared = self._by_tree(queries, shared_k.mT).masked_fill_(self.hidden[:, None, None], -torch.inf)
        weights = torch.cat([on_shared, queries @ own_k.mT], dim=-1).softmax(-1)
        span = shared_k.shape[2]
        output = self._by_tree(weights[..., :span], shared_v) + weights[..., span:] @ own_v
        return output.flatten(1, 2)[None].to(q.dtype)

    def _seat_rows(self) -> None:
        taken, seats = Counter[int](), []
        for tree in self.trees:
            seats.append(taken[tree])
            taken[tree] += 1
        self.seats_per_tree = max(taken.values())
        self.row_trees, self.row_seats = torch.tensor([self.trees, seats], device=self.device)

    def _by_tree(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each row by its tree's matrix, reading that matrix once for all of the tree's rows."""
        seated = rows.new_zeros(*matrices.shape[:2], self.seats_per_tree, *rows.shape[2:])
        seated[self.row_trees, :, self.row_seats] = rows
        products = (seated.flatten(2, 3) @ matrices).unflatten(2, (self.seats_per_tree, -1))
        return products[self.row_trees, :, self.row_seats]
