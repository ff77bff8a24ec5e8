"""Flash attention on a GPU, with no mask and one call a layer: over trees, and over a vision tower's windows."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from georeason.backbones import Backbone
from georeason.backbones.mrope import Qwen2VL
from georeason.kernels.proofs import proved, random_like

WINDOWS = "flash_windows"  # a tower passes all its windows in one call to an attention with "flash" in its name
HALVES = (torch.bfloat16, torch.float16)  # the only types that the kernel takes
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}  # not in 2.11
# On an H100 torch prefers cuDNN, which builds a plan for each new shape, and our shapes seldom repeat.
without_cudnn = partial(sdpa_kernel, [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


class FlashTreeAttention:
    """Laid out depth first, trees are one run of tokens for each leaf.

    A run's keys are the path to its last token. Its queries are the end of that path, so plain causal attention fits.
    """

    def __init__(self, ends: Tensor, device: torch.device, queries: Tensor | None = None) -> None:
        """`ends` is a pack's. `queries` are the places of the tokens that ask, if not all do."""
        queries = torch.arange(len(ends)) if queries is None else queries
        goes_on = (F.pad(queries.diff(), (0, 1)) == 1) & (ends[queries] > queries + 1)
        lasts = (~goes_on).nonzero()[:, 0]
        paths = [(ends[: place + 1] > place).nonzero()[:, 0] for place in queries[lasts].tolist()]
        self.keys = torch.cat(paths).to(device)
        self.query_starts = F.pad(lasts + 1, (1, 0)).int().to(device)
        self.key_starts = torch.tensor([0, *map(len, paths)]).cumsum(0).int().to(device)
        # A bound that seldom changes, since a compiled layer takes it as a constant.
        self.longest = max(4096, 1 << max(map(len, paths)).bit_length())

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))  # [length, heads, dim]
        # The gradients of a key's copies add up, which bf16 would round at each sum.
        k, v = ((x.float() if x.requires_grad else x).index_select(0, self.keys).to(q.dtype) for x in (k, v))
        return _flash(q.contiguous(), k, v, self.query_starts, self.key_starts, self.longest, scale, causal=True)[None]


def flash_fits_trees(backbone: Backbone) -> bool:
    weight, (heads, kv_heads, dim) = backbone.head.weight, head_shape(backbone)
    if not _has_flash(weight):
        return False

    def trial(fast: bool) -> list[Tensor]:
        places = torch.arange(300)
        ends = torch.tensor([300] * 140 + [250] * 20 + [190] * 30 + [250] * 60 + [300] * 50)  # three leaves
        sees = ((places <= places[:, None]) & (places[:, None] < ends)).to(weight.device)
        inputs = [random_like(1, n, 300, dim + i, like=weight)[..., i:] for i, n in enumerate((heads, *[kv_heads] * 2))]
        with torch.enable_grad():
            q, k, v = (x.contiguous().requires_grad_() for x in inputs)
            attention = FlashTreeAttention(ends, weight.device)
            output = attention(0, q, k, v, dim**-0.5) if fast else _masked(q, k, v, sees)
            return [output, *torch.autograd.grad(output.square().sum(), (q, k, v))]

    case = heads, kv_heads, dim, weight.dtype
    return proved("flash attention", case, partial(trial, True), partial(trial, False))


def head_shape(backbone: Backbone) -> tuple[int, int, int]:
    """The language model's query heads, key and value heads, and the width of one."""
    text = backbone.model.config.text_config
    dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    return text.num_attention_heads, text.num_key_value_heads, dim


@contextmanager
def flash_tower(backbone: Backbone) -> Iterator[None]:
    """The Qwen series' towers would otherwise make an attention call for each window of each image."""
    tower = backbone.model.config.vision_config
    before = tower._attn_implementation
    try:
        again = torch.is_grad_enabled() and backbone.model.is_activation_checkpointing  # after this block has ended
        if (
            isinstance(backbone, Qwen2VL)
            and not again
            and (backbone.head.weight.is_cpu or _flash_fits_windows(backbone))
        ):
            tower._attn_implementation = WINDOWS  # set_attn_implementation would look for the flash-attn package
        with nullcontext() if again else without_cudnn():
            yield
    finally:
        tower._attn_implementation = before


def _windows(module: Any, q: Tensor, k: Tensor, v: Tensor, **kw: Any) -> tuple[Tensor, None]:
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    if q.is_cpu:
        return _equal_windows(q, k, v, kw["cu_seq_lens_q"].diff(), kw["scaling"]), None
    starts = kw["cu_seq_lens_q"].to(q.device, torch.int32)
    return _flash(q, k, v, starts, starts, int(kw["max_length_q"]), kw["scaling"], causal=False), None


def _equal_windows(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, scale: float) -> Tensor:
    """A CPU has no kernel for windows of any lengths, so neighbours of one length are a batch."""
    sizes, counts = lengths.unique_consecutive(return_counts=True)
    outputs = []
    for size, *run in zip(sizes.tolist(), *(x.split((sizes * counts).tolist()) for x in (q, k, v)), strict=True):
        queries, keys, values = (x.unflatten(0, (-1, size)).transpose(1, 2) for x in run)
        outputs.append(F.scaled_dot_product_attention(queries, keys, values, scale=scale).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


AttentionInterface.register(WINDOWS, _windows)


def _flash_fits_windows(backbone: Backbone) -> bool:
    weight, tower = backbone.head.weight, backbone.model.config.vision_config
    dim = getattr(tower, "embed_dim", tower.hidden_size) // tower.num_heads
    if not _has_flash(weight):
        return False

    def trial(fast: bool) -> list[Tensor]:
        window = (torch.arange(264) < 64).to(weight.device)
        runs = {"cu_seq_lens_q": torch.tensor([0, 64, 264]), "max_length_q": 200, "scaling": dim**-0.5}
        with torch.enable_grad():
            q, k, v = inputs = random_like(3, 1, 2, 264, dim, like=weight).requires_grad_()
            output = _windows(None, q, k, v, **runs)[0] if fast else _masked(q, k, v, window == window[:, None])[0]
            return [output, *torch.autograd.grad(output.square().sum(), inputs)]

    return proved("flash attention in the tower", (dim, weight.dtype), partial(trial, True), partial(trial, False))


def _has_flash(weight: Tensor) -> bool:
    return weight.is_cuda and weight.dtype in HALVES


def _flash(
    q: Tensor, k: Tensor, v: Tensor, query_starts: Tensor, key_starts: Tensor, longest: int, scale: float, causal: bool
) -> Any:
    # A window over everything, in place of none, keeps newer torches from choosing cuDNN.
    options: dict[str, Any] = {"scale": scale, "window_size": (-1, 0 if causal else longest)} | _GROUPED
    return varlen_attn(q, k, v, query_starts, key_starts, longest, longest, **options)


def _masked(q: Tensor, k: Tensor, v: Tensor, sees: Tensor) -> Tensor:
    """Attention by its definition, in fp32: `[1, length, heads, dim]`."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = (q.float() @ k.mT * q.shape[-1] ** -0.5).masked_fill(~sees, -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2)
