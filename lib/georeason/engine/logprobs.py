"""The one definition of a log-probability: logits over temperature, with media placeholders masked."""

from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from georeason.backbones import Backbone

CHUNK, GPU_CHUNK = 2**21, 2**27  # logits held at once
LEAST_ROWS = 128  # of a chunk; with fewer, its product would slow down


def distribution(backbone: Backbone, hidden: Tensor, temperature: float | Tensor) -> Tensor:
    """Log-probabilities `[rows, vocabulary]` of the next token."""
    logits = backbone.head(hidden).float().div_(temperature)
    return logits.index_fill_(1, backbone.masked_tokens, -torch.inf).log_softmax(-1)


def token_logprobs(backbone: Backbone, hidden: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """Log-probabilities `[rows]` of `tokens`, with gradients, without keeping any logits.

    With a frozen head W, d logp / d hidden = (W[token] - p W) / temperature. It is worked
    out while a chunk's probabilities are at hand, and attached as a term whose value is zero.
    """
    weight, values, gradients = backbone.head.weight, [], []
    rows = max(LEAST_ROWS, (GPU_CHUNK if weight.is_cuda else CHUNK) // len(weight))
    if weight.requires_grad and torch.is_grad_enabled():  # a head that trains computes each chunk again

        def chosen(states: Tensor, targets: Tensor) -> Tensor:
            return distribution(backbone, states, temperature).gather(1, targets[:, None])[:, 0]

        again = partial(checkpoint, chosen, use_reentrant=False)
        return torch.cat(list(map(again, hidden.split(rows), tokens.split(rows))))
    with torch.no_grad():
        for states, targets in zip(hidden.split(rows), tokens[:, None].split(rows), strict=True):
            logprobs = distribution(backbone, states, temperature)
            values.append(logprobs.gather(1, targets)[:, 0])
            if hidden.requires_grad:
                surplus = logprobs.exp_().scatter_(1, targets, values[-1].expm1()[:, None])  # p - onehot
                gradients.append((surplus.to(weight.dtype) @ weight).float() / -temperature)
    if not hidden.requires_grad:
        return torch.cat(values)
    return torch.cat(values) + ((hidden - hidden.detach()) * torch.cat(gradients)).sum(-1)
