"""Decoding on a GPU: lay rollouts out in a pool, step until all have ended, and read them back."""

from collections.abc import Hashable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from georeason.backbones import Backbone
from georeason.engine.kv_cache import KVCache
from georeason.engine.pack import Pack, pack
from georeason.engine.pool import IDLE, Pool, slot_bytes
from georeason.engine.sampling import Continuation, Sampling
from georeason.engine.score import micro_batches
from georeason.engine.tree import Branch, Node
from georeason.kernels.fused import read_adapter
from georeason.support.devices import total_bytes

PREFILL_TOKENS = 2**14  # in one pass
STEPS_PER_LOOK = 4  # of the host, which then gives the rows of rollouts that have ended to waiting ones
KEPT_SHARE = 1 / 12  # of the GPU's memory. A larger pool is an evaluation's, and training needs the room back
TRAINING_BYTES = 14  # between updates, a weight that trains has an fp32 copy, Adam's two moments and a reference
_pools: WeakKeyDictionary[Backbone, tuple[Hashable, Pool]] = WeakKeyDictionary()


def decode_in_pool(
    backbone: Backbone,
    layers: nn.ModuleList,
    starts: Sequence[Node],
    rooms: Sequence[int],
    sampling: Sampling,
    draws: Tensor,
    kv_cache: KVCache | None,
) -> list[Continuation]:
    """`layers` are the backbone's for decoding. `rooms` has the most tokens that each start may get."""
    distinct = list(dict.fromkeys(starts))
    batches = micro_batches([Branch(start, start) for start in distinct], PREFILL_TOKENS)
    groups = [distinct] if kv_cache else [[distinct[index] for index in batch] for batch in batches]
    packs = [pack(group) for group in groups]

    prefixes, positions, taken = dict[Node, Tensor](), dict[Node, int](), IDLE + 1
    for group, packed in zip(groups, packs, strict=True):
        for start, place in zip(group, packed.places, strict=True):
            span = packed.spans[start.tree]
            prefixes[start] = taken + span[packed.sees(place, span)]
            positions[start] = int(packed.positions[:, place].max())
        taken += len(packed.tokens)
    new = torch.arange(taken, taken + sum(rooms)).split(list(rooms))
    paths = [
        torch.tensor([IDLE]),
        *(torch.cat([prefixes[start], slots]) for start, slots in zip(starts, new, strict=True)),
    ]
    lengths = torch.tensor([1, *(len(prefixes[start]) for start in starts)])

    pool = _pool(backbone, layers, (taken + sum(rooms), len(paths), max(map(len, paths)) + 1))
    _prefill(backbone, pool, packs, kv_cache)
    read_adapter(layers)
    padded, count = pad_sequence(paths, batch_first=True, padding_value=IDLE), len(paths)
    pool.paths[:count, : padded.shape[1]], pool.lengths[:count] = padded, lengths
    pool.limits[:count] = torch.tensor(list(map(len, paths)))
    pool.offsets[:count] = torch.tensor([0, *map(positions.__getitem__, starts)]) - lengths
    pool.draws[taken : taken + sum(rooms)] = torch.cat([row[:room] for row, room in zip(draws, rooms, strict=True)])
    pool.temperature.fill_(sampling.temperature)
    last_tokens = [token for token in (*backbone.stop_tokens, *sampling.pause_after) if token < len(pool.is_last)]
    pool.is_last.zero_().index_fill_(0, torch.tensor(last_tokens, dtype=torch.long, device=backbone.device), True)

    while left := {row: n for row, n in enumerate((pool.limits - pool.lengths)[:count].tolist()) if n}:
        pool.advance(backbone, list(left), len(packs[0].positions), min(STEPS_PER_LOOK, max(left.values())))

    grown = (pool.lengths[:count].cpu() - lengths)[1:].tolist()
    return _read_back(pool, starts, [slots[:length] for slots, length in zip(new, grown, strict=True)], kv_cache)


def tokens_that_fit(backbone: Backbone) -> int:
    """How many tokens a GPU can decode with at once. A search holds each in the pool and in two memories.

    It is the same on every run with this GPU, since the batches decide how bf16 rounds.
    """
    base = (weight for name, weight in backbone.model.named_parameters() if "lora_" not in name)
    weights = sum(weight.nbytes + TRAINING_BYTES * weight.numel() * weight.requires_grad for weight in base)
    return (total_bytes(backbone.device) - weights) // (4 * slot_bytes(backbone))


def _pool(backbone: Backbone, layers: nn.ModuleList, size: tuple[int, int, int]) -> Pool:
    """The last call's, with its graphs, if it is large enough and they would still read the right weights."""
    key = layers, backbone.head.weight.data_ptr(), id(backbone.head.bias)
    last_key, pool = _pools.pop(backbone, (None, None))
    if pool is None or last_key != key or any(need > has for need, has in zip(size, pool.size, strict=True)):
        roomy = [need + need // 4 for need in size]
        if pool and last_key == key:  # calls of two shapes may take turns
            roomy = list(map(max, roomy, pool.size))
        pool = None  # frees it before the next is made
        pool = Pool(backbone, *(roomy if _is_small(backbone, roomy[0]) else size))
    if _is_small(backbone, pool.size[0]):
        _pools[backbone] = key, pool
    return pool


def _is_small(backbone: Backbone, slots: int) -> bool:
    return slots * slot_bytes(backbone) <= KEPT_SHARE * total_bytes(backbone.device)


def _prefill(backbone: Backbone, pool: Pool, packs: Sequence[Pack], kv_cache: KVCache | None) -> None:
    taken = IDLE + 1
    for packed in packs:
        slots, reader = slice(taken, taken := taken + len(packed.tokens)), kv_cache or KVCache()
        pool.hidden[slots] = reader.read(backbone, packed)
        for layer, pair in reader.layers.items():
            for side, [part] in enumerate(pair):
                pool.cache[layer, slots, side] = part[0].transpose(0, 1)


def _read_back(
    pool: Pool, starts: Sequence[Node], slots: Sequence[Tensor], kv_cache: KVCache | None
) -> list[Continuation]:
    every, lengths = torch.cat(list(slots)).to(pool.tokens.device), list(map(len, slots))
    columns = (values[every].cpu().split(lengths) for values in (pool.tokens, pool.logprobs, pool.entropies))
    found, nodes = [], list[Node]()
    for start, tokens, logprobs, entropies in zip(starts, *columns, strict=True):
        branch = start.extend(tokens.tolist())
        found.append(Continuation(branch.leaf, logprobs.tolist(), entropies.tolist()))
        nodes += branch.nodes if kv_cache else ()
    if kv_cache:
        once = {node: index for index, node in enumerate(nodes)}  # rollouts that agree have computed a node twice
        kept = every[torch.tensor(list(once.values()), device=every.device)]
        cache = {layer: tuple(held[kept].permute(1, 2, 0, 3)[:, None]) for layer, held in enumerate(pool.cache)}
        kv_cache.add(list(once), cache, pool.hidden[kept])
    return found
