"""The language model's layers on a GPU: LoRA in bf16, one compiled layer for all, and checkpointing as memory requires.

A pass runs on copies of the layers that share the model's weights. The model itself is not changed.
"""

import copy
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from georeason.backbones import Backbone
from georeason.kernels.flash import FlashTreeAttention
from georeason.kernels.merging import Lora, is_dropping, is_plain
from georeason.kernels.proofs import proved, random_like
from georeason.kernels.swapping import swapped
from georeason.support.devices import free_bytes

COMPILED_FROM = 16  # tokens in a pass; the compiler would treat a single one as another shape
SUMMED_UP_TO = 16  # the highest rank whose LoRA products are written as sums in a decode step
_copies: WeakKeyDictionary[Backbone, dict[Hashable, nn.ModuleList]] = WeakKeyDictionary()
_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


@contextmanager
def fused(backbone: Backbone, tokens: int, decoding: bool = False) -> Iterator[None]:
    """For one pass over this many tokens."""
    decoder = backbone.model.get_decoder()
    originals, layers, rotary = decoder.layers, fused_layers(backbone, decoding), decoder.rotary_emb
    if layers:
        compiled = tokens >= COMPILED_FROM and not any(map(is_dropping, _lora_layers(originals[0])))
        kept = _layers_that_fit(backbone, tokens, compiled) if torch.is_grad_enabled() else len(layers)
        for number, layer in enumerate(list[Any](layers)):
            layer.compiled, layer.checkpointed = compiled, number < len(layers) - kept
    if decoding and rotary.rope_type == "dynamic":
        # It would ask the GPU whether a position lies beyond those of training, and below them it is the default.
        rotary = copy.copy(rotary)
        rotary.rope_type = "default"
    with swapped([(decoder, "layers", layers or originals), (decoder, "rotary_emb", rotary)]):
        yield


def fused_layers(backbone: Backbone, decoding: bool) -> nn.ModuleList | None:
    """The same list whenever the model uses the same adapter. None on a CPU, or for special attention or LoRA."""
    if not (backbone.head.weight.is_cuda and backbone.plain_attention):
        return None
    originals = backbone.model.get_decoder().layers
    adapted = [linear for layer in originals for linear in _lora_layers(layer)]
    if not all(map(is_plain, adapted)):
        return None
    key = decoding, backbone.head.weight.requires_grad, *((linear, *linear.active_adapters) for linear in adapted)
    if key not in (known := _copies.setdefault(backbone, {})):
        sample = originals[len(originals) // 2]
        known[key] = nn.ModuleList(_Layer(layer, number, sample, decoding) for number, layer in enumerate(originals))
    return known[key]


def read_adapter(layers: nn.Module) -> None:
    """Give the decoding layers the adapter's weights as they are now."""
    for module in layers.modules():
        if isinstance(module, _DecodingLora):
            module.read_adapter()


def _lora_layers(layer: nn.Module) -> list[lora.LoraLayer]:
    return [linear for part in layer.children() for linear in part.children() if isinstance(linear, lora.LoraLayer)]


def kept_values(backbone: Backbone) -> int:
    """How many a compiled layer keeps of each token, for the backward pass."""
    text = backbone.model.config.text_config
    return 3 * text.intermediate_size + 10 * text.hidden_size


def _layers_that_fit(backbone: Backbone, tokens: int, compiled: bool) -> int:
    """How many layers can keep their activations for the backward pass. The others compute them again."""
    first = backbone.model.get_decoder().layers[0]
    if first.gradient_checkpointing and first.training:
        return 0
    each = tokens * kept_values(backbone) * backbone.head.weight.element_size() * (1 if compiled else 2)
    return int(0.8 * free_bytes(backbone.device) / each) - 3  # a layer's backward pass, and the logits


class _DecodingLora(Lora):
    """A CUDA graph reads fixed addresses, so this holds copies of the adapter's weights."""

    def __init__(self, layer: lora.LoraLayer) -> None:
        super().__init__(layer)
        dtype = getattr(self.base, "compute_dtype", self.base.weight.dtype)  # the first is a 4-bit layer's
        self.downs, self.ups = (w.new_empty(w.shape, dtype=dtype) for w in (self.down.weight, self.up.weight.T))
        self.read_adapter()

    @torch.no_grad()
    def read_adapter(self) -> None:
        self.downs.copy_(self.down.weight)
        torch.mul(self.up.weight.T, self.scale, out=self.ups)

    def forward(self, inputs: Tensor) -> Tensor:
        if not torch.compiler.is_compiling() or len(self.downs) > SUMMED_UP_TO:
            return self.base(inputs) + F.linear(inputs, self.downs) @ self.ups
        # For a few rows, a product costs its launch. Sums are compiled into the kernels around them.
        low = (inputs[..., None, :].float() * self.downs).sum(-1)
        added = sum(low[..., rank, None] * self.ups[rank] for rank in range(len(self.ups)))
        return (self.base(inputs) + added).to(inputs.dtype)


class _Layer(nn.Module):
    """Stands in for a decoder layer. `sample` is the layer on which the compiled code is proved."""

    def __init__(self, original: nn.Module, number: int, sample: nn.Module, decoding: bool) -> None:
        super().__init__()
        layer = self.layer = _copied(original, _DecodingLora if decoding else Lora)
        layer.gradient_checkpointing, layer.self_attn.layer_idx = False, 0  # all look alike to the compiler
        self.number, self.decoding, self.compiled, self.checkpointed = number, decoding, False, False
        self.prove = partial(_trial, sample, decoding)
        adapted = [(linear.r[linear.active_adapters[0]], *linear.weight.shape) for linear in _lora_layers(original)]
        first = next(original.parameters())
        self.shape = type(original), first.shape, first.requires_grad, *adapted

    def forward(self, hidden: Tensor, *, position_embeddings: Any, attend: Callable[..., Tensor], **_: Any) -> Tensor:
        learning = torch.is_grad_enabled()
        case = self.shape, self.decoding, learning
        trial = partial(self.prove, case, hidden, position_embeddings, attend)
        compiled = self.compiled and (isinstance(attend, FlashTreeAttention) or not learning)
        compiled = compiled and proved("compiled layers", case, partial(trial, True), partial(trial, False))
        run = partial(self.run_compiled, case) if compiled else self.run
        if self.checkpointed:
            return checkpoint(run, hidden, position_embeddings, attend, use_reentrant=False, preserve_rng_state=True)
        return run(hidden, position_embeddings, attend)

    def run(self, hidden: Tensor, angles: Any, attend: Callable[..., Tensor]) -> Tensor:
        return _call(self.layer, hidden, angles, lambda _, *inputs: attend(self.number, *inputs))

    def run_compiled(self, case: Hashable, hidden: Tensor, angles: Any, attend: Any) -> Tensor:
        hidden = hidden.requires_grad_() if torch.is_grad_enabled() else hidden.detach()  # the same in every layer
        for tensor in (hidden, *angles):
            torch._dynamo.maybe_mark_dynamic(tensor, tensor.ndim - 2)
        if torch.is_grad_enabled():
            for tensor in (attend.keys, attend.query_starts, attend.key_starts):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
            return _compiled(case)(self.layer, hidden, angles, attend)
        before = _attend.set(partial(attend, self.number))
        try:
            return _compiled(case)(self.layer, hidden, angles, _unseen)
        finally:
            _attend.reset(before)


def _copied(module: nn.Module, kind: type[Lora]) -> Any:
    if isinstance(module, lora.LoraLayer):
        return kind(module)
    copied = copy.copy(module)
    copied._modules = {name: _copied(child, kind) for name, child in module.named_children()}
    copied.training = False
    return copied


def _call(layer: nn.Module, hidden: Tensor, angles: Any, attend: Callable[..., Tensor]) -> Tensor:
    return layer(hidden, position_embeddings=angles, attend=attend)


@cache
def _compiled(case: Hashable) -> Callable[..., Tensor]:
    return _compile("inductor")


def _compile(backend: Any) -> Callable[..., Tensor]:
    """A copy of the function each time, since torch compiles only eight versions of one."""
    return torch.compile(FunctionType(_call.__code__.replace(), globals()), fullgraph=True, backend=backend)


def _unseen(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Attention that the compiler does not look into, so it may read and write a KV cache."""
    return _attend_op(*(x.transpose(1, 2).contiguous() for x in (q, k, v)), scale)


def _attend_now(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    return _attend.get()(*(x.transpose(1, 2) for x in (q, k, v)), scale).contiguous()


_attend_op = torch.library.custom_op("georeason::attend", _attend_now, mutates_args=())
_attend_op.register_fake(lambda q, k, v, scale: torch.empty_like(q))


def _trial(
    sample: Any, decoding: bool, case: Hashable, hidden: Tensor, angles: Any, attend: Any, fast: bool
) -> list[Tensor]:
    """What a layer adds to a random input, and its gradients. Its LoRA is random too, since a new one adds nothing."""

    def mixed(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return (q + (k - v).repeat_interleave(q.shape[1] // k.shape[1], dim=1)).transpose(1, 2)

    layer, learning = copy.deepcopy(sample).eval(), torch.is_grad_enabled()
    for linear in _lora_layers(layer):
        for up in linear.lora_B.parameters():
            up.data = random_like(*up.shape, like=up) / 20
    inputs, attend = random_like(*hidden.shape, like=hidden).requires_grad_(learning), attend if learning else mixed
    if fast:
        added = _Layer(layer, 0, sample, decoding).run_compiled(case, inputs, angles, attend) - inputs
    else:
        added = _call(layer, inputs, angles, attend) - inputs
    if not learning:
        return [added]
    trained = [weight for weight in layer.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(added.float().square().sum(), [inputs, *trained])
    return [added.detach(), *gradients]
