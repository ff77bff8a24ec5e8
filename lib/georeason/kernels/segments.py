"""Attention to a part of the keys at a time: for decoding, and on a CPU for trees, which then need no mask.

Each part gives an output and the log-sum-exp of its scores, from which the whole follows exactly.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# The kernel behind `scaled_dot_product_attention`, which does not return the log-sum-exp.
_flash = torch._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
HIDDEN = -1e30  # a bias. With -inf, a part whose keys are all hidden would have no log-sum-exp


def part_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, on any device and without gradients."""
    if q.is_cpu:
        return _flash(q, k, v, attn_mask=bias, scale=scale)
    scores = q @ k.mT * scale if bias is None else q @ k.mT * scale + bias
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def add_part(output: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> Tensor:
    """Changes `output` to what it is with another part's keys too."""
    return output.lerp_(part, (part_lse - lse).sigmoid_().unsqueeze(-1))


class Segment(NamedTuple):
    keys: slice
    queries: slice  # those that see them
    causal: bool  # whether the keys' own tokens are the first of the queries


def segments_of(ends: Tensor, queries: Tensor) -> list[Segment]:
    """A pack's tokens between one fork or leaf and the next. `queries` are the places of the tokens that ask."""
    asks = torch.zeros_like(ends).index_fill_(0, queries, 1)
    bounds = F.pad(((ends.diff() != 0) | (asks.diff() != 0)).nonzero()[:, 0] + 1, (1, 0))
    columns = bounds, F.pad(bounds[1:], (0, 1), value=len(ends)), asks[bounds]
    seeing = torch.searchsorted(queries, bounds), torch.searchsorted(queries, ends[bounds])
    return [
        Segment(slice(start, stop), slice(first, last), bool(causal))
        for start, stop, causal, first, last in zip(*map(Tensor.tolist, (*columns, *seeing)), strict=True)
        if first < last
    ]


@dataclass(frozen=True)
class SegmentAttention:
    """Ancestors-only attention in one call for each segment, whose queries follow it without a gap."""

    segments: list[Segment]

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        grouped = q.squeeze(0).unflatten(0, (k.shape[1], -1))
        output = _Segments.apply(grouped, k.transpose(0, 1), v.transpose(0, 1), self.segments, scale)
        return output.permute(2, 0, 1, 3).flatten(1, 2)[None]


class _Segments(torch.autograd.Function):
    """Queries are `[kv heads, group, length, dim]`, and keys and values `[kv heads, 1, length, dim]`."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: list[Segment], scale: float) -> Any:
        output, total = torch.zeros_like(q), torch.full_like(q[..., 0], -torch.inf)
        for segment in segments:
            part, lse = _flash(*_inputs(segment, q, k, v), is_causal=segment.causal, scale=scale)
            so_far = total[:, :, segment.queries]
            add_part(output[:, :, segment.queries], so_far, part, lse)
            torch.logaddexp(so_far, lse, out=so_far)
        ctx.save_for_backward(q, k, v, output, total)
        ctx.segments, ctx.scale = segments, scale
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        """Given the whole's output and log-sum-exp, the kernel gives a part's share of the whole's gradients."""
        q, k, v, output, total = ctx.saved_tensors
        dq, dk, dv = map(torch.zeros_like, (q, k, v))
        for segment in ctx.segments:
            dy, y, lse = (x[:, :, segment.queries] for x in (gradients[0], output, total))
            of_q, *of_pair = _flash_backward(dy, *_inputs(segment, q, k, v), y, lse, 0, segment.causal, scale=ctx.scale)
            dq[:, :, segment.queries].add_(of_q)
            for whole, part in zip((dk, dv), of_pair, strict=True):
                torch.sum(part, 1, keepdim=True, out=whole[:, :, segment.keys])
        return dq, dk, dv, None, None


def _inputs(segment: Segment, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each query head is shown keys of its own, since the backward pass has work for one thread a key head."""
    keys, values = (x[:, :, segment.keys].expand(-1, q.shape[1], -1, -1) for x in (k, v))
    return q[:, :, segment.queries], keys, values
