"""Timing each case beside its peer.

Each side has a process of its own, so that peak memory is its own, and they take steps in turn.
"""

import math
import multiprocessing
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch

from georeason.bench.cases import CASES
from georeason.bench.workload import Job, Workload
from georeason.data.images import IMAGE_SUFFIXES
from georeason.data.readers.folders import find_files
from georeason.kernels.precision import FP32_VARIABLE
from georeason.support import progress
from georeason.support.errors import InputError
from georeason.support.files import write_text

REAL = "grpo_real"


def benchmark(folder: Path, steps: int, cases: Sequence[str] = (), images: Path | None = None) -> pd.DataFrame:
    """Median seconds per step after one to warm up, their spread, and peak memory. results.csv keeps other rows.

    The case with real weights runs only if it is given a folder of real `images`.
    """
    if unknown := [case for case in cases if case not in CASES]:
        raise InputError(f"Unknown case {unknown[0]!r}. Choose from: {', '.join(CASES)}.")
    photos = tuple(find_files(images, *IMAGE_SUFFIXES)) if images else ()
    if REAL in cases and not photos:
        raise InputError(f"{REAL} needs a folder with some images. Give it as DATA, or with --images.")
    path, cases = folder / "results.csv", cases or [case for case in CASES if photos or case != REAL]
    rows = {row["case"]: row for row in pd.read_csv(path).to_dict("records")} if path.exists() else {}
    for case in cases:
        rows[case] = _measure(case, steps, photos if case == REAL else ())
        write_text(path, pd.DataFrame(rows.values()).to_csv(index=False, float_format="%.2f"))
    return pd.DataFrame([rows[case] for case in cases])


def _measure(name: str, steps: int, photos: tuple[Path, ...]) -> dict[Any, Any]:
    case = CASES[name]
    seconds, peak = take_turns(name, {"peer": case.theirs, "ours": case.ours}, replace(case.load, photos=photos), steps)
    peer, ours = map(median, seconds.values())
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    row = {"case": name, "device": device, "peer": case.peer, "peer_s": peer, "ours_s": ours, "ratio": peer / ours}
    spreads = {
        f"{side}_spread_s": max(times) - min(times) if steps > 1 else math.nan for side, times in seconds.items()
    }
    return row | {"peer_gib": peak["peer"], "ours_gib": peak["ours"]} | spreads


def take_turns(
    case: str, sides: Mapping[str, Callable[[Job], None]], load: Workload, steps: int
) -> tuple[dict[str, list[float]], dict[str, float]]:
    """Each side's seconds for the steps after one to warm up, and its peak GiB."""
    context, pipes, peak = multiprocessing.get_context("spawn"), {}, dict[str, float]()
    seconds: dict[str, list[float]] = {side: [] for side in sides}
    with TemporaryDirectory() as scratch:
        try:
            for side, work in sides.items():
                pipes[side], theirs = context.Pipe()
                context.Process(
                    target=_work, args=(work, load, Path(scratch, side), steps + 1, theirs), daemon=True
                ).start()
                theirs.close()
            for pipe in pipes.values():
                pipe.recv()  # loaded, and idle until its turn
            for step in range(steps + 1):
                for side, pipe in pipes.items():
                    pipe.send(None)
                    elapsed, gib = pipe.recv()
                    peak[side] = max(gib, peak.get(side, 0))
                    seconds[side].append(elapsed)
                    name = f"step {step}" if step else "warm-up"
                    print(f"{case}, {side}, {name}: {elapsed:.2f} s, {peak[side]:.2f} GiB", flush=True)
        except (EOFError, ConnectionError):
            raise InputError(f"A side of {case} died. Its error is above; without one, memory ran out.") from None
        finally:
            for process in multiprocessing.active_children():
                process.kill()
    return {side: times[1:] for side, times in seconds.items()}, peak


def _work(work: Callable[[Job], None], load: Workload, folder: Path, steps: int, pipe: Connection) -> None:
    progress.QUIET_SECONDS = math.inf  # its clock would count the other side's turns
    os.environ[FP32_VARIABLE] = "1"  # both sides have the same precision
    torch.backends.cuda.enable_cudnn_sdp(False)  # for the peers: it builds a plan for each new length
    started = time.perf_counter()

    def hand_over() -> None:
        nonlocal started
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        report = time.perf_counter() - started, progress.peak_gib()
        if torch.cuda.is_available():
            torch.cuda.empty_cache()  # the other side needs the room
            torch.cuda.reset_peak_memory_stats()
        pipe.send(report)
        pipe.recv()
        started = time.perf_counter()

    work(Job(load, folder, steps, hand_over))
