"""`make check-gpu`: speed, memory and agreement at the papers' true shapes, on random weights."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch

from georeason.bench import grpo, trees
from georeason.bench.harness import benchmark, take_turns
from georeason.bench.workload import DEVICE, TEMPERATURE, Job, Workload
from georeason.engine import Sampling, score
from georeason.errors import InputError
from georeason.table_files import write_csv
from georeason.train.grpo import Groups

RATIOS = {"grpo_step": 5, "greedy_eval": 2}
MEMORY_GIB, BF16_NOISE = 80e9 / 2**30, 0.1
_LONGEST = Workload(new_tokens=512, checkpointing=True)  # as the paper profile trains
FITS: dict[str, tuple[Callable[[Job], None], Workload]] = {
    "EAR": (grpo.ours, replace(_LONGEST, model="qwen2.5-vl-7b")),
    "RemoteZero": (partial(grpo.ours, crops=True), replace(_LONGEST, model="qwen3-vl-8b")),
    "Tree-GRPO": (trees.our_tree_step, replace(_LONGEST, model="glm-4.1v-9b")),
}
Row = tuple[str, float, bool | None]  # what was measured, its value, and whether it meets its target


def check_gpu(folder: Path) -> pd.DataFrame:
    """Writes gpu.csv after each measurement."""
    if DEVICE != "cuda":
        raise InputError("These checks need a CUDA GPU with 80 GB, and torch sees none. On a CPU, run make bench.")
    rows = []
    for row in _checks(folder):
        rows.append(row)
        write_csv(
            table := pd.DataFrame(rows, columns=["check", "value", "met"]).astype({"met": str}), folder / "gpu.csv"
        )
    return table


def _checks(folder: Path) -> Iterator[Row]:
    for case, ratio in benchmark(folder, 2, list(RATIOS))[["case", "ratio"]].to_numpy():
        yield f"{case}: times as fast as its peer (target {RATIOS[case]})", ratio, ratio >= RATIOS[case]
    for method, (work, load) in FITS.items():
        seconds, peaks = take_turns(method, {"ours": work}, load, steps=1)
        yield f"{load.model} with {method}: seconds for a step", seconds["ours"][0], None
        yield f"{load.model} with {method}: peak GiB", peaks["ours"], peaks["ours"] < MEMORY_GIB
    yield from efficiency(Workload())


def efficiency(load: Workload, limit_side: int = 8192) -> Iterator[Row]:
    """The limits are measured here too, by a large sum and a large product. Work is counted from the weights alone."""
    solver, *_ = trees.our_models(load)
    backbone, sampling = solver.backbone, Sampling(load.new_tokens, TEMPERATURE)
    weights = [*backbone.model.get_decoder().layers.parameters(), backbone.head.weight]
    with TemporaryDirectory() as folder:
        problems = Job(load, Path(folder), 1, lambda: None).problems()
        starts = solver.ask(problems)
    grow = partial(Groups(grpo.GENERATIONS), backbone, starts, sampling, range(len(starts)))
    paths = [path for group in grow() for path in group]
    tokens, square = sum(len(start.tree) for start in starts), weights[-1].new_ones(limit_side, limit_side)
    with torch.no_grad():
        gap = (
            torch.cat(score(backbone, paths, TEMPERATURE)).cpu()
            - torch.tensor([path.logprobs for path in paths]).flatten()
        )
    groups = [paths[first : first + grpo.GENERATIONS] for first in range(0, len(paths), grpo.GENERATIONS)]
    update = _seconds(lambda: [torch.cat(score(backbone, group, TEMPERATURE)).sum().backward() for group in groups])
    flops = 4 * tokens * sum(weight.numel() for weight in weights) / update  # forward, and backward to the inputs
    streamed = load.new_tokens * sum(weight.nbytes for weight in weights) / _seconds(grow)
    long = square.repeat(16, 1)
    yield "decoding: percent of memory bandwidth", 100 * streamed * _seconds(long.sum) / long.nbytes, None
    yield "update: percent of peak FLOPs", 100 * flops * _seconds(lambda: square @ square) / (2 * limit_side**3), None
    yield "mean gap of sampling and training log-probabilities", (mean := gap.abs().mean().item()), mean < BF16_NOISE


def _seconds(work: Callable[[], object]) -> float:
    """The second of two runs."""
    wait = torch.get_device_module(DEVICE).synchronize
    for _ in range(2):
        wait()
        started = time.perf_counter()
        work()
        wait()
    return time.perf_counter() - started
