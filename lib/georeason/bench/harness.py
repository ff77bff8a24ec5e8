"""Timing each case beside its peer.

Each side has a process of its own, so that peak memory is its own, and they take steps in turn.
"""

import math
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch

from georeason import progress
from georeason.bench import grpo, trees
from georeason.bench.workload import Job
from georeason.errors import InputError
from georeason.files import write_text

# Each case's peer, and what each side runs.
CASES: dict[str, tuple[str, Callable[[Job], None], Callable[[Job], None]]] = {
    "grpo_step": ("trl.GRPOTrainer", grpo.theirs, grpo.ours),
    "remotezero_step": ("trl.GRPOTrainer", partial(grpo.theirs, crops=True), partial(grpo.ours, crops=True)),
    "best_of_32": ("generate and a batched verifier", trees.their_best_of_32, trees.our_best_of_32),
    "tree_step": ("the tree as separate sequences", trees.their_tree_step, trees.our_tree_step),
}


def benchmark(folder: Path, steps: int, cases: Sequence[str] = ()) -> pd.DataFrame:
    """Median seconds per step after one to warm up, and peak memory. results.csv keeps the other cases' rows."""
    if unknown := [case for case in cases if case not in CASES]:
        raise InputError(f"Unknown case {unknown[0]!r}. Choose from: {', '.join(CASES)}.")
    path = folder / "results.csv"
    rows = {row["case"]: row for row in pd.read_csv(path).to_dict("records")} if path.exists() else {}
    for case in cases or CASES:
        rows[case] = _measure(case, steps)
        write_text(path, pd.DataFrame(rows.values()).to_csv(index=False, float_format="%.2f"))
    return pd.DataFrame([rows[case] for case in cases or CASES])


def _measure(case: str, steps: int) -> dict[Any, Any]:
    context, pipes, peak = multiprocessing.get_context("spawn"), {}, {}
    seconds: dict[str, list[float]] = {"peer": [], "ours": []}
    with TemporaryDirectory() as scratch:
        try:
            for side, work in zip(seconds, CASES[case][1:], strict=True):
                pipes[side], theirs = context.Pipe()
                context.Process(target=_work, args=(work, Path(scratch, side), steps + 1, theirs), daemon=True).start()
                theirs.close()
            for pipe in pipes.values():
                pipe.recv()  # loaded, and idle until its turn
            for step in range(steps + 1):
                for side, pipe in pipes.items():
                    pipe.send(None)
                    elapsed, peak[side] = pipe.recv()
                    seconds[side].append(elapsed)
                    name = f"step {step}" if step else "warm-up"
                    print(f"{case}, {side}, {name}: {elapsed:.1f} s, {peak[side]:.2f} GiB", flush=True)
        finally:
            for process in multiprocessing.active_children():
                process.kill()
    peer, ours = (median(times[1:]) for times in seconds.values())
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    row = {"case": case, "device": device, "peer": CASES[case][0], "peer_s": peer, "ours_s": ours}
    return row | {"ratio": peer / ours, "peer_gib": peak["peer"], "ours_gib": peak["ours"]}


def _work(work: Callable[[Job], None], folder: Path, steps: int, pipe: Connection) -> None:
    progress.QUIET_SECONDS = math.inf  # its clock would count the other side's turns
    started = time.perf_counter()

    def hand_over() -> None:
        nonlocal started
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        pipe.send((time.perf_counter() - started, peak / 2**30))
        pipe.recv()
        started = time.perf_counter()

    work(Job(folder, steps, hand_over))
