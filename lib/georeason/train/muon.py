"""Muon for the hidden matrices and AdamW for the rest, as the one optimizer that `Trainer` takes.

`torch.optim.Muon` multiplies in bf16, which on CPUs without bf16 units takes longer than the rest of a step.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9


def orthogonalise(matrix: Tensor) -> Tensor:
    """Push all singular values towards 1, by Muon's quintic Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix


class MuonAdamW(torch.optim.AdamW):
    def __init__(self, matrices: Sequence[Tensor], others: Sequence[Tensor], muon_lr: float, adam_lr: float) -> None:
        groups: list[dict[str, Any]] = [{"params": others}, {"params": matrices, "lr": muon_lr}]
        super().__init__(groups, lr=adam_lr, betas=(0.9, 0.95), weight_decay=0.0)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[1]
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
            self.state[weight].setdefault("step", torch.zeros(()))  # AdamW looks for it when it loads a checkpoint
            velocity.lerp_(weight.grad, 1 - MOMENTUM)
            weight.mul_(1 - 0.05 * group["lr"])
            weight.sub_(orthogonalise(weight.grad.lerp(velocity, MOMENTUM)), alpha=group["lr"])
            weight.grad = None  # so that AdamW passes over it
        return super().step(closure)
