"""`make reproduce-all`: every table, two notebooks at a time where the model is small.

A second thread does little for a model of the demo's size, and a second job does nearly as much as the first.
"""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from functools import partial
from itertools import product
from multiprocessing import get_context
from typing import Any, NamedTuple

import torch

from georeason.pipeline import sweep
from georeason.pipeline.models import describe_model
from georeason.pipeline.report import write_page
from georeason.settings import Settings

WORKERS = 2


class Job(NamedTuple):
    work: Callable[[], None]
    after: Sequence[str] = ()


def reproduce_all(
    tables: Sequence[str], backbones: Sequence[str], seeds: Sequence[str], parameters: dict[str, Any]
) -> None:
    started, plans = time.monotonic(), [settings for _, settings in sweep.plans(backbones, seeds, parameters)]
    if torch.get_num_threads() > 1 and all(map(has_room_for_two, plans)):
        for settings, words in product(plans, (False, True)):
            describe_model(settings, None, words)  # makes the base models, which both processes may need
        _in_parallel(_jobs(tables, backbones, seeds, parameters))
        write_page(plans[-1])
    else:
        for table in tables:
            sweep.reproduce(table, backbones, seeds, parameters)
    sweep.say_finished("all", plans[-1], started)


def has_room_for_two(settings: Settings) -> bool:
    """A small model and generated scenes, in one process."""
    alone = settings.gpus == 1 and "RANK" not in os.environ
    return alone and settings.made_here and settings.generated and not settings.data


def _jobs(
    tables: Sequence[str], backbones: Sequence[str], seeds: Sequence[str], parameters: dict[str, Any]
) -> dict[str, Job]:
    """The long ones come first, so that short ones fill the end. No two that may run together make the same stage."""

    def notebook(name: str, **settings: str) -> Callable[[], None]:
        return partial(sweep.run_notebooks, [name], backbones, seeds, parameters | settings)

    ablations = [name for table in tables for name in sweep.ablations_of(table)]
    return {
        "tree_grpo": Job(notebook(sweep.ALIGNMENT, solver_ablations="false")),
        "table2": Job(partial(sweep.reproduce, "table2", backbones, seeds, parameters)),
        "alignment": Job(notebook(sweep.ALIGNMENT), ["tree_grpo"]),
        "search": Job(notebook(sweep.SEARCH, solver_ablations="false"), ["tree_grpo"]),
        "verifiers": Job(notebook(sweep.SEARCH), ["alignment", "search"]),
        **{name: Job(notebook(sweep.GRPO, ablation=name), ["table2"]) for name in ablations},
        "remotezero": Job(notebook(sweep.REMOTEZERO), ["table2"]),
        "tables": Job(partial(sweep.execute, sweep.TABLES, *sweep.plans(backbones, seeds, parameters)[-1]), ablations),
    }


def _in_parallel(jobs: Mapping[str, Job]) -> None:
    """A failure stops only the jobs that come after it. None is queued, since it would start even after Ctrl-C."""
    print("Two notebooks run at a time, so their lines are mixed.", flush=True)
    threads, begun = torch.get_num_threads() // WORKERS, dict[str, Future[None]]()
    with ProcessPoolExecutor(WORKERS, get_context("spawn"), _limit_threads, (threads,)) as pool:
        while True:
            running = {future for future in begun.values() if not future.done()}
            succeeded = {name for name, future in begun.items() if future not in running and not future.exception()}
            ready = [name for name, job in jobs.items() if name not in begun and succeeded.issuperset(job.after)]
            if ready and len(running) < WORKERS:
                begun[ready[0]] = pool.submit(jobs[ready[0]].work)
            elif running:
                wait(running, return_when=FIRST_COMPLETED)
            else:
                break
    for future in begun.values():
        future.result()


def _limit_threads(threads: int) -> None:
    """The notebooks' kernels inherit it."""
    os.environ["OMP_NUM_THREADS"] = str(threads)
