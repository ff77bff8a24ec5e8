"""Parts of a decoder layer for a CPU, which give the model's own results with fewer passes over memory."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import cached_property, reduce
from operator import getitem
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from georeason.backbones import Backbone
from georeason.backbones.mrope import Qwen25VL
from georeason.kernels.precision import tower_in_bf16
from georeason.kernels.products import FEW_ROWS, Product, packed
from georeason.kernels.swapping import StandIn, Swap, swapped

PART_BYTES, LEAST_ROWS = 2**22, 512  # of an MLP's activations; with fewer rows, its products would slow down
LLAMA_ATTENTIONS = {"LlamaAttention", "Qwen2Attention", "Qwen2VLAttention", "Qwen2_5_VLAttention"}
_parts = ContextVar[tuple[Tensor, ...]]("parts", default=())  # the places of the tokens at hand, each among the last


def lean_tower(backbone: Backbone) -> AbstractContextManager[None]:
    """Qwen2.5-VL's tower has a decoder layer's norms and MLP."""
    if not (type(backbone) is Qwen25VL and backbone.head.weight.is_cpu) or tower_in_bf16(backbone):
        return nullcontext()
    tower = backbone.model.model.visual
    mlps = [(block, "mlp", LeanMlp(block.mlp, tower.config.intermediate_size)) for block in tower.blocks]
    return swapped([*mlps, *lean_norms(tower)])


def lean_attentions(decoder: Any) -> list[Swap]:
    """For Llama's kind. Others normalise their queries and keys, or pair their channels in another way."""
    alike = (layer for layer in decoder.layers if type(getattr(layer, "self_attn", None)).__name__ in LLAMA_ATTENTIONS)
    return [(layer, "self_attn", _Attention(layer.self_attn)) for layer in alike]


def lean_norms(decoder: nn.Module) -> list[Swap]:
    """For Llama's kind of RMSNorm. Gemma's adds 1 to its weight, and has another name for its epsilon."""
    return [
        (parent, name, _Norm(norm))
        for parent in decoder.modules()
        for name, norm in parent.named_children()
        if type(norm).__name__.endswith("RMSNorm") and hasattr(norm, "variance_epsilon")
    ]


class LeanMlp(StandIn):
    """An MLP, on so few tokens at a time that its wide activations stay in the processor's cache."""

    def __init__(self, mlp: Any, width: int) -> None:
        super().__init__()
        self.mlp, self.rows = mlp, max(LEAST_ROWS, PART_BYTES // (4 * width))
        self.swiglu = hasattr(mlp, "gate_proj") and isinstance(mlp.act_fn, SiLUActivation)

    def forward(self, hidden: Tensor) -> Tensor:
        parts = math.ceil(hidden.shape[-2] / self.rows)
        if parts == 1:
            return self._part(hidden)
        chunks = zip(torch.arange(hidden.shape[-2]).chunk(parts), hidden.chunk(parts, -2), strict=True)
        return torch.cat([_on_part(self._part, places, chunk) for places, chunk in chunks], -2)

    @cached_property
    def gate_up(self) -> Product | None:
        return packed(self.mlp.gate_proj, self.mlp.up_proj)

    def _part(self, hidden: Tensor) -> Tensor:
        if not self.swiglu:
            return self.mlp(hidden)
        if hidden.shape[-2] <= FEW_ROWS and self.gate_up:
            gate, up = self.gate_up(hidden).chunk(2, -1)
        else:
            gate, up = self.mlp.gate_proj(hidden), self.mlp.up_proj(hidden)
        learning = torch.is_grad_enabled()
        return self.mlp.down_proj(_SwiGlu.apply(gate, up) if learning else F.silu(gate, inplace=True).mul_(up))


class OnlyAt(nn.Module):
    """A module that works on each token by itself, for these tokens alone. The others get zero."""

    def __init__(self, module: nn.Module, places: Tensor) -> None:
        super().__init__()
        self.module, self.places = module, places

    def forward(self, hidden: Tensor) -> Tensor:
        rows = _on_part(self.module, self.places, hidden.index_select(1, self.places))
        return among_zeros(rows, self.places, hidden.shape[1])


def at_hand(values: Tensor) -> Tensor:
    """Of a value for each token of the pass, those of the tokens that the running module was given."""
    return reduce(getitem, _parts.get(), values)


def _on_part(module: Callable[[Tensor], Tensor], places: Tensor, hidden: Tensor) -> Tensor:
    before = _parts.set((*_parts.get(), places))
    try:
        return module(hidden)
    finally:
        _parts.reset(before)


def among_zeros(rows: Tensor, places: Tensor, length: int) -> Tensor:
    """From `[1, places, ...]` to `[1, length, ...]`."""
    return rows.new_zeros(1, length, *rows.shape[2:]).index_copy_(1, places, rows)


class _Attention(StandIn):
    """Its rotary embedding takes three operations in place of seven."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.held = attention, torch.tensor([-1.0, 1.0]).repeat_interleave(attention.head_dim // 2)

    @cached_property
    def qkv(self) -> Product | None:
        model, _ = self.held
        return packed(model.q_proj, model.k_proj, model.v_proj)

    def forward(self, hidden_states: Tensor, position_embeddings: Any, attend: Any, **_: Any) -> tuple[Tensor, None]:
        (model, signs), (cos, sin) = self.held, position_embeddings
        shape, signed = (*hidden_states.shape[:2], -1, model.head_dim), sin * signs

        def heads(product: Product) -> Tensor:
            return product(hidden_states).view(shape).transpose(1, 2)

        def rotated(x: Tensor) -> Tensor:
            return (x * cos).addcmul_(x.roll(model.head_dim // 2, -1), signed)

        if shape[1] <= FEW_ROWS and self.qkv:
            every = heads(self.qkv)
            kv_heads = every.shape[1] // (model.num_key_value_groups + 2)
            qk, v = every.tensor_split([-kv_heads], 1)
            q, k = rotated(qk).tensor_split([-kv_heads], 1)
        else:
            q, k, v = rotated(heads(model.q_proj)), rotated(heads(model.k_proj)), heads(model.v_proj)
        return model.o_proj(attend(model.layer_idx, q, k, v, model.scaling).flatten(2)), None


class _SwiGlu(torch.autograd.Function):
    """silu(gate) * up, which keeps its two inputs and nothing else."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Any:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(gradients[0] * up, gate), F.silu(gate).mul_(gradients[0])


class _Norm(StandIn):
    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.held = norm.weight, torch.tensor(norm.variance_epsilon)

    def forward(self, hidden: Tensor) -> Tensor:
        return _RmsNorm.apply(hidden, *self.held) if torch.is_grad_enabled() else _normed(hidden, *self.held)[0]


def _normed(x: Tensor, weight: Tensor, epsilon: Tensor) -> tuple[Tensor, Tensor]:
    """With the factor that gives each row a mean square of one."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    factor = torch.addcmul(epsilon, length, length, value=1 / x.shape[-1]).rsqrt_()
    return (x * factor).mul_(weight), factor


class _RmsNorm(torch.autograd.Function):
    """Autograd would go back through each of its six operations, and take three times as long."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: Tensor) -> Any:
        output, factor = _normed(x, weight, epsilon)
        ctx.save_for_backward(x, weight, factor)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        x, weight, factor = ctx.saved_tensors
        of_weight = (x * factor).mul_(gradients[0]).sum_to_size(weight.shape) if ctx.needs_input_grad[1] else None
        dy = gradients[0] * weight
        along_x = torch.linalg.vecdot(dy, x)[..., None] * factor.square() / x.shape[-1]
        return dy.addcmul_(x, along_x, value=-1).mul_(factor), of_weight, None
