"""Linear attention over trees. Such a layer carries a state from token to token, in place of keys and values.

A tree is cut into segments at its forks. Each goes through the model's own layer once, from the state at which its
parent ended. So the image and the prompt are shared here too.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from georeason.backbones import Backbone
from georeason.engine.pack import Pack
from georeason.support.batching import grouped

# (the layer, its input [1, length, width]) -> its output
Recur = Callable[[Any, Tensor], Tensor]


@dataclass
class State:
    """Of some rows. It answers the calls that a layer makes on transformers' `Cache`, and changes nothing in place."""

    inputs: Tensor  # [rows, channels, kernel - 1]: the last inputs of the layer's convolution
    memory: Tensor  # [rows, heads, key dim, value dim]

    @classmethod
    def empty(cls, layer: Any, like: Tensor) -> "State":
        memory = like.new_zeros(1, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim, dtype=torch.float32)
        return cls(like.new_zeros(1, layer.conv_dim, layer.conv_kernel_size - 1), memory)

    @classmethod
    def joined(cls, states: Sequence["State"]) -> "State":
        return cls(torch.cat([state.inputs for state in states]), torch.cat([state.memory for state in states]))

    def __getitem__(self, rows: Any) -> "State":
        return State(self.inputs[rows], self.memory[rows])

    def advance(self, layer: Any, hidden: Tensor) -> Tensor:
        """The layer's output for these further tokens `[rows, length, width]`."""
        return type(layer).forward(layer, hidden, cache=self)

    def get_conv_state(self, *_: Any, **__: Any) -> None:
        """With one, the layer would write to it."""

    def update_conv_state(self, inputs: Tensor, *_: Any, **__: Any) -> Tensor:
        inputs = torch.cat([self.inputs, inputs], dim=-1)
        self.inputs = inputs[..., -self.inputs.shape[-1] :]
        return inputs

    def get_recurrent_state(self, *_: Any, **__: Any) -> Tensor:
        return self.memory

    def get_recurrent_states_to_keep(self, *_: Any) -> int:
        return 0

    def update_recurrent_state(self, memory: Tensor, *_: Any) -> None:
        self.memory = memory


class TreeRecurrence:
    """For one pass over a pack. With `keep`, `states` gets each layer's at the pack's requested nodes."""

    def __init__(self, pack: Pack, keep: bool = False) -> None:
        ends, self.kept, self.states = pack.ends.tolist(), pack.places.tolist() if keep else [], dict[int, State]()
        cuts = {0, len(ends), *(place + 1 for place in self.kept)}
        cuts |= {place for place in range(1, len(ends)) if ends[place] != ends[place - 1]}
        segments, path = [], list[int]()  # the path has the last place of each segment above this one
        self.spans = list(pairwise(sorted(cuts)))
        for first, end in self.spans:
            path = [last for last in path if ends[last] > first]
            continued = keep or ends[end - 1] > end
            segments.append(((len(path), end - first if continued else 0), first, end, path[-1] if path else None))
            path.append(end - 1)
        # Padding would spoil a last state. So segments share a call if they are equally long, or if none goes on.
        self.batches = [batch for _, batch in sorted(grouped(segments, lambda segment: segment[0]).items())]

    def __call__(self, layer: Any, hidden: Tensor) -> Tensor:
        states, outputs = dict[int | None, State]({None: State.empty(layer, hidden)}), {}
        parts = dict(zip(self.spans, hidden[0].split([end - first for first, end in self.spans]), strict=True))
        for batch in self.batches:
            state = State.joined([states[parent] for *_, parent in batch])
            rows = pad_sequence([parts[first, end] for _, first, end, _ in batch], batch_first=True)
            for row, (output, (_, first, end, _)) in enumerate(zip(state.advance(layer, rows), batch, strict=True)):
                outputs[first, end], states[end - 1] = output[: end - first], state[row : row + 1]
        if self.kept:
            self.states[layer.layer_idx] = State.joined([states[place] for place in self.kept])
        return torch.cat([outputs[span] for span in self.spans])[None]


def tree_recurrence(pack: Pack, backbone: Backbone, keep: bool = False) -> TreeRecurrence | None:
    return TreeRecurrence(pack, keep) if backbone.recurrent_layers else None


def next_tokens(states: Mapping[int, State]) -> Recur:
    """For a decode step, whose tokens are one of each row."""
    return lambda layer, hidden: states[layer.layer_idx].advance(layer, hidden.transpose(0, 1)).transpose(0, 1)


def accept_trees(backbone: Backbone) -> None:
    """transformers has no interface for these layers. Calls without our keyword go to the layer as ever."""
    for layer in backbone.recurrent_layers:
        layer.forward = MethodType(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Module, hidden_states: Tensor, *args: Any, recur: Recur | None = None, **kwargs: Any) -> Tensor:
    return recur(layer, hidden_states) if recur else type(layer).forward(layer, hidden_states, *args, **kwargs)
