"""GRPO's way of growing a tree, and its advantages (equation 6 of the EAR paper)."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from georeason.backbones import Backbone
from georeason.engine import Branch, Node, Rollout, Sampling, grow
from georeason.support.errors import InputError


@dataclass(frozen=True)
class Groups:
    """Trees of depth one: `leaves` independent samples for each question."""

    leaves: int

    def __post_init__(self) -> None:
        if not isinstance(self.leaves, int) or self.leaves < 1:
            raise InputError(f"Groups takes a number of samples, 1 or more, and not {self.leaves!r}.")

    def __call__(
        self, backbone: Backbone, starts: Sequence[Node], sampling: Sampling, seeds: Sequence[Hashable]
    ) -> list[list[Rollout]]:
        repeated = [start for start in starts for _ in range(self.leaves)]
        rollouts = grow(backbone, repeated, sampling, [(seed, i) for seed in seeds for i in range(self.leaves)])
        return [rollouts[first : first + self.leaves] for first in range(0, len(rollouts), self.leaves)]


def group_advantages(group: Sequence[Branch], rewards: Tensor) -> Sequence[Tensor]:
    """(R - mean) / (std + 1e-4), the same for every token of a sample."""
    return (torch.stack([*centred_advantages(group, rewards)]) / _spread(rewards)).unbind()


def centred_advantages(group: Sequence[Branch], rewards: Tensor) -> Sequence[Tensor]:
    """R - mean. Equal rewards give exactly zero, whatever their mean rounds to."""
    return (torch.zeros_like(rewards) if rewards.min() == rewards.max() else rewards - rewards.mean()).unbind()


def _spread(rewards: Tensor) -> Tensor | float:
    return rewards.std() + 1e-4 if len(rewards) > 1 else 1.0


# For each `grpo_scaling`: what a group's rewards are divided by, from those and from all of the step's.
SCALES: dict[str, Callable[[Tensor, Tensor], Tensor | float]] = {
    "group": lambda group, step: _spread(group),
    "batch": lambda group, step: _spread(step),
    "none": lambda group, step: 1.0,
}
