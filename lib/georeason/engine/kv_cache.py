"""Keys and values that outlast a call, so that a search passes each token through each model once."""

from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from georeason.backbones import Backbone
from georeason.engine.attention import run_pack
from georeason.engine.pack import Pack
from georeason.engine.recurrent import State, tree_recurrence
from georeason.engine.vision import features_of


class KVCache:
    """What one model has computed for the last pack that it was given, and has decoded since.

    Branches that the next pack leaves out are freed. It belongs to one adapter at one weight version:
    make a new one after an update, and another for another adapter.
    """

    def __init__(self) -> None:
        self.places: dict[Hashable, int] = {}
        self.size = 0
        self.passed = 0  # tokens that went through the model
        self.layers: dict[int, list[list[Tensor]]] = {}  # keys and values, each in parts [1, kv heads, tokens, dim]
        self.hidden: list[Tensor] = []  # in parts [tokens, width]
        self.states: dict[int, State] = {}  # of the layers with linear attention, at the last pack's requested nodes

    @torch.no_grad()
    def read(self, backbone: Backbone, pack: Pack, starts_rows: bool = False) -> Tensor:
        """A last hidden state for each token of the pack; those of its nodes may be read. Only new tokens are computed.

        `starts_rows` says that decoding will go on from its requested nodes.
        """
        if recur := tree_recurrence(pack, backbone, keep=starts_rows):  # its states are not kept for every token
            self.places, self.size, self.layers, self.hidden, self.states = {}, 0, {}, [], recur.states
        names, device = pack.names(), backbone.device
        sources = torch.tensor([self.places.get(name, -1) for name in names])
        fresh = (sources < 0).nonzero()[:, 0]
        sources[fresh] = self.size + torch.arange(len(fresh))
        order = sources.to(device) if self.size else None

        def joined(parts: list[Tensor], axis: int) -> list[Tensor]:
            return parts if order is None else [torch.cat(parts, axis).index_select(axis, order)]

        def with_earlier(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = self.layers.get(layer, [[], []])
            [k], [v] = self.layers[layer] = [joined([*keys, k], 2), joined([*values, v], 2)]
            return k, v

        if len(fresh):
            nodes = torch.tensor([place for places in pack.nodes.values() for place in places.values()])
            features = features_of(backbone, (t.view for t in pack.spans if (t, "image", 0) not in self.places))
            self.hidden.append(run_pack(backbone, pack, nodes, features, recur, fresh, with_earlier))
        else:
            self.layers = {layer: [joined(parts, 2) for parts in pair] for layer, pair in self.layers.items()}
        self.hidden = joined(self.hidden, 0)
        self.places, self.size = {name: place for place, name in enumerate(names)}, len(names)
        self.passed += len(fresh)
        return self.hidden[0]

    def add(self, names: Sequence[Hashable], layers: Mapping[int, Sequence[Tensor]], hidden: Tensor) -> None:
        """Tokens that have just been decoded."""
        self.places.update(zip(names, range(self.size, self.size + len(names)), strict=True))
        self.size += len(names)
        self.passed += len(names)
        self.hidden.append(hidden)
        for layer, pair in layers.items():
            for parts, new in zip(self.layers[layer], pair, strict=True):
                parts.append(new)
