"""RL losses, as pure functions of the sampled tokens. `low` and `high` say how far from 1 a ratio is clipped."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from georeason.settings.rl import UpdateConfig
from georeason.support.errors import InputError


@dataclass(frozen=True)
class Tokens:
    """Some of a step's paths, end to end. Each tensor has one value for each of their tokens."""

    logprobs: Tensor  # of the policy, with gradients
    advantages: Tensor
    kl_penalty: Tensor  # beta times the KL estimate
    lengths: list[int]  # of these paths
    paths_in_step: int
    old_logprobs: Tensor  # of the policy that sampled them
    mean_length: float  # of all the step's paths
    max_length: int  # that a path may have

    @property
    def ratio(self) -> Tensor:
        """The policy's probability over the sampling policy's. In a step's first update its value is 1."""
        return (self.logprobs - self.old_logprobs).exp()

    def mean_of_paths(self, values: Tensor) -> Tensor:
        """These paths' part of the step's mean over paths of each path's token mean."""
        shares = torch.cat([torch.full((length,), 1 / length) for length in self.lengths])
        return (values * shares.to(values.device)).sum() / self.paths_in_step

    def mean_of_tokens(self, values: Tensor) -> Tensor:
        """These paths' part of the mean over all the step's tokens."""
        return values.sum() / (self.paths_in_step * self.mean_length)


Loss = Callable[[Tokens], Tensor]


def kl_divergence(logprobs: Tensor, reference: Tensor) -> Tensor:
    """GRPO's per-token estimate of KL(policy || reference)."""
    difference = reference - logprobs
    return difference.expm1() - difference


def clipped_gain(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """PPO's objective: a token gains nothing more once its ratio has moved far enough in the right direction."""
    return torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def grpo_loss(tokens: Tokens, low: float = 0.2, high: float = 0.2) -> Tensor:
    """Equation 6 of the EAR paper. Each path weighs the same, however long it is."""
    return tokens.mean_of_paths(tokens.kl_penalty - clipped_gain(tokens.ratio, tokens.advantages, low, high))


def dr_grpo_loss(tokens: Tokens, low: float = 0.2, high: float = 0.2) -> Tensor:
    """Divided by a constant, so that a wrong answer is not punished less for being long."""
    losses = tokens.kl_penalty - clipped_gain(tokens.ratio, tokens.advantages, low, high)
    return losses.sum() / (tokens.paths_in_step * tokens.max_length)


def dapo_loss(tokens: Tokens, low: float = 0.2, high: float = 0.28) -> Tensor:
    """Each token weighs the same, and has more room to rise than to fall."""
    return tokens.mean_of_tokens(tokens.kl_penalty - clipped_gain(tokens.ratio, tokens.advantages, low, high))


def gspo_loss(tokens: Tokens, low: float = 3e-4, high: float = 4e-4) -> Tensor:
    """One ratio for a path: the geometric mean of its tokens'. Each token keeps its own gradient and advantage."""
    drifts = (tokens.logprobs.detach() - tokens.old_logprobs).split(tokens.lengths)
    mean_drift = torch.cat([drift.mean().expand_as(drift) for drift in drifts])
    ratio = (mean_drift + (tokens.logprobs - tokens.logprobs.detach())).exp()
    return tokens.mean_of_paths(tokens.kl_penalty - clipped_gain(ratio, tokens.advantages, low, high))


def cispo_loss(tokens: Tokens, high: float = 4.0) -> Tensor:
    """The ratio is only a weight, with a cap. So no token loses its gradient."""
    weights = tokens.ratio.detach().clamp(max=1 + high)
    return tokens.mean_of_tokens(tokens.kl_penalty - weights * tokens.advantages * tokens.logprobs)


def sapo_loss(tokens: Tokens, positive: float = 1.0, negative: float = 1.05) -> Tensor:
    """A smooth gate in place of clipping. Its temperature follows the advantage's sign."""
    temperature = torch.where(tokens.advantages > 0, positive, negative)
    gate = torch.sigmoid(temperature * (tokens.ratio - 1)) * 4 / temperature
    return tokens.mean_of_paths(tokens.kl_penalty - gate * tokens.advantages)


LOSSES: dict[str, Loss] = {
    "grpo": grpo_loss,
    "dr_grpo": dr_grpo_loss,
    "dapo": dapo_loss,
    "gspo": gspo_loss,
    "cispo": cispo_loss,
    "sapo": sapo_loss,
}


def chosen_loss(loss: Loss, options: UpdateConfig) -> Loss:
    """A method's loss, as the settings replace and clip it."""
    if options.grpo_loss != "grpo":
        if loss not in (grpo_loss, LOSSES[options.grpo_loss]):
            raise InputError(f"grpo_loss={options.grpo_loss} would replace the Method's own loss. Leave one out.")
        loss = LOSSES[options.grpo_loss]
    bounds = {"low": options.grpo_clip_low, "high": options.grpo_clip_high}
    bounds = {side: bound for side, bound in bounds.items() if bound is not None}
    for side in bounds:
        if side not in inspect.signature(loss).parameters:
            name = getattr(loss, "__name__", "This loss")
            raise InputError(f"{name} has no argument `{side}`, so grpo_clip_{side} would do nothing. Leave it out.")
    return partial(loss, **bounds) if bounds else loss


def clipped_tokens(loss: Loss, tokens: Tokens) -> list[bool]:
    """For each token that has an advantage, whether this loss gives it no gradient for that."""
    logprobs = tokens.logprobs.detach().requires_grad_()
    loss(replace(tokens, logprobs=logprobs, kl_penalty=0 * logprobs)).backward()
    assert logprobs.grad is not None
    return (logprobs.grad == 0)[tokens.advantages != 0].tolist()
