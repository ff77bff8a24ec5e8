"""`georeason bench --counts`: what a GRPO step asks of a GPU at the papers' true shapes. It needs no GPU."""

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch

from georeason.backbones import Backbone, View, wrap
from georeason.backbones.tiny import random_model
from georeason.bench.counter import Counter
from georeason.bench.grpo import GENERATIONS
from georeason.bench.shapes import SHAPES
from georeason.bench.workload import TEMPERATURE, Workload, quantize
from georeason.engine import Branch, KVCache, Tree, score
from georeason.engine.pack import pack
from georeason.engine.pool import Pool
from georeason.evaluation.tables import write_csv
from georeason.kernels import fused
from georeason.train.adapters import FrozenAdapter, new_adapter

IMAGE_TOKENS, INSTRUCTION_TOKENS, QUERY_TOKENS = 841, 80, 25
LOADS = [
    Workload("qwen2.5-vl-3b", memory_gb=80),
    Workload("qwen2.5-vl-7b", memory_gb=80),
    Workload("qwen2.5-vl-7b", memory_gb=40, new_tokens=512),
    Workload("qwen2.5-vl-7b", memory_gb=20, new_tokens=512, load_in_4bit=True),
]
UNEVEN_STEPS = 100


class _OnGpu(torch.nn.Parameter):
    is_cuda = True  # which is how the engine chooses its path


def counts(folder: Path) -> pd.DataFrame:
    """A row for each load. Launches, bytes and syncs are of one tree's reference pass and update."""
    frame = pd.DataFrame([count_step(load) for load in LOADS])
    write_csv(frame, folder / "counts.csv")
    print(f"Compilations in {UNEVEN_STEPS} uneven steps after the first: {recompilations(LOADS[0], UNEVEN_STEPS)}")
    return frame


def count_step(load: Workload) -> dict[str, Any]:
    """The peak is of a step's language passes, with the weights, the decoding pool, the gradients and Adam's state."""
    with _meta_gpu(load) as (backbone, reference, counter):
        groups = [_group(backbone, [load.new_tokens] * GENERATIONS) for _ in range(load.prompts)]
        trained = [weight for weight in backbone.model.parameters() if weight.requires_grad]
        kept = [[torch.empty_like(weight) for weight in 2 * trained], _pool(backbone, groups)]
        KVCache().read(backbone, pack([group[0].start for group in groups]))
        for group in groups[:2]:  # the second meets the first's gradients
            counter.launches = counter.moved = counter.syncs = 0
            _update(backbone, reference, group)
        del kept
    row = {name: getattr(load, name) for name in ("model", "load_in_4bit", "new_tokens", "memory_gb")}
    figures = {"launches": counter.launches, "moved_gb": counter.moved / 1e9, "syncs": counter.syncs}
    return row | figures | {"peak_gb": counter.peak / 1e9}


def recompilations(load: Workload, steps: int) -> int:
    """All layers run one compiled layer, so a model of one layer shows them all."""
    rng, known = random.Random(0), []
    with _meta_gpu(load, num_hidden_layers=1) as (backbone, reference, counter):
        counter.scheduling = False
        for _ in range(1 + steps):
            group = _group(backbone, [rng.randint(2, 2 * load.new_tokens) for _ in range(GENERATIONS)])
            _update(backbone, reference, group)
            known.append(counter.compilations)
    return known[-1] - known[0]


@contextmanager
def _meta_gpu(load: Workload, **changes: Any) -> Iterator[tuple[Backbone, Any, Counter]]:
    family, text, vision = SHAPES[load.model]
    with torch.device("meta"):
        model, processor = random_model(family, (), text | changes, vision)
    backbone, counter = wrap(model.bfloat16(), processor, IMAGE_TOKENS), Counter()
    states = quantize(backbone) if load.load_in_4bit else []
    reference = FrozenAdapter(new_adapter(backbone, rank=8, alpha=32))
    model.to("meta")  # peft makes an adapter on the CPU
    backbone.head.weight = _OnGpu(backbone.head.weight, requires_grad=False)
    counter.hold([*model.parameters(), *states])
    replaced = {
        "kernels.fused._compiled": cache(lambda case: fused._compile(counter.backend)),
        "kernels.fused.free_bytes": lambda device: (load.memory_gb or 80) * 1e9 - counter.held,
        **dict.fromkeys(("kernels.fused.proved", "kernels.flash.proved", "kernels.paged.proved"), lambda *_: True),
    }
    with ExitStack() as stack:
        for name, value in replaced.items():
            stack.enter_context(patch(f"georeason.{name}", value))
        stack.enter_context(patch.dict("os.environ", TRANSFORMERS_DISABLE_TORCH_CHECK="1"))  # it reads values
        yield backbone, reference, stack.enter_context(counter)


def _group(backbone: Backbone, lengths: Sequence[int]) -> list[Branch]:
    """Answers that share no token."""
    tokens = torch.full((IMAGE_TOKENS,), backbone.model.config.image_token_id)
    features = backbone.head.weight.new_empty(1, IMAGE_TOKENS, backbone.head.in_features)
    view = View(tokens, torch.arange(IMAGE_TOKENS).expand(3, -1), features, (800, 800), (812, 812))
    start = Tree(range(INSTRUCTION_TOKENS), view).root.extend(range(QUERY_TOKENS)).leaf
    return [start.extend([number] * length) for number, length in enumerate(lengths)]


def _pool(backbone: Backbone, groups: Sequence[Sequence[Branch]]) -> Pool:
    """With the quarter to spare that a pool is made with."""
    slots = sum(len(group[0].leaf.tree) for group in groups)
    return Pool(backbone, slots + slots // 4, len(groups) * GENERATIONS, slots // len(groups))


def _update(backbone: Backbone, reference: Any, group: Sequence[Branch]) -> None:
    with torch.no_grad(), reference():
        score(backbone, group, TEMPERATURE)
    torch.cat(score(backbone, group, TEMPERATURE)).sum().backward()
