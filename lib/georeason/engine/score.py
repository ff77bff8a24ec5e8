"""`score`: one forward pass over whole trees, with or without gradients."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from georeason.backbones import Backbone
from georeason.engine.attention import run_pack
from georeason.engine.kv_cache import KVCache
from georeason.engine.logprobs import token_logprobs
from georeason.engine.pack import pack
from georeason.engine.recurrent import tree_recurrence
from georeason.engine.tree import Branch, Node, Tree
from georeason.engine.vision import features_of
from georeason.kernels.merging import merged


def hidden_states(backbone: Backbone, nodes: Sequence[Node], cache: KVCache | None = None) -> Tensor:
    """The last hidden state `[nodes, width]` at each node, for any head to read. With a `cache`, no gradients."""
    packed = pack(nodes)
    with merged(backbone, inference=cache is not None):
        if cache:
            hidden = cache.read(backbone, packed)
        else:
            features = features_of(backbone, (tree.view for tree in packed.spans))
            hidden = run_pack(backbone, packed, packed.places, features, tree_recurrence(packed, backbone))
    return hidden.index_select(0, packed.places.to(hidden.device))


def score(backbone: Backbone, branches: Sequence[Branch], temperature: float = 1.0) -> list[Tensor]:
    """The log-probability of each token of each branch. A token that branches share is computed once."""
    rows: dict[Node, int] = {}
    order = [rows.setdefault(node, len(rows)) for branch in branches for node in branch.nodes]
    hidden = hidden_states(backbone, [node.parent for node in rows])
    tokens = torch.tensor([tree.tokens[at] for tree, at in rows], device=hidden.device)
    logprobs = token_logprobs(backbone, hidden, tokens, temperature)
    in_order = logprobs.index_select(0, torch.tensor(order, device=hidden.device))
    return list(in_order.split([len(branch.nodes) for branch in branches]))


def micro_batches(branches: Sequence[Branch], token_budget: int) -> Iterator[list[int]]:
    """Indices of the branches, in batches of whole trees. A tree over the budget is a batch by itself."""
    trees: dict[Tree, list[int]] = {}
    for index, branch in enumerate(branches):
        trees.setdefault(branch.leaf.tree, []).append(index)
    batch, size = list[int](), 0
    for tree, indices in trees.items():
        if batch and size + len(tree) > token_budget:
            yield batch
            batch, size = [], 0
        batch, size = batch + indices, size + len(tree)
    if batch:
        yield batch
