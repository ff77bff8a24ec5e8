"""`georeason bench --interfaces`: whole jobs as a user runs them, from the command line and from Python."""

import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from georeason.bench.stages import IMAGES, write_examples, write_model
from georeason.bench.workload import QUERY, Workload
from georeason.evaluation.tables import write_csv
from georeason.support.errors import InputError

LOAD, SIZES = Workload(side=224, new_tokens=48), (1, 10)
# Each job's command, and its Python call. They run in a folder with the examples, each on what the last has left.
JOBS = {
    "sft": (
        ["train", "examples.jsonl", "--model", "../model", "--out", "sft", "sft_epochs=1", "max_new_tokens=96"],
        "gr.train_sft('../model', 'examples.jsonl', 'sft', sft_epochs=1, max_new_tokens=96)",
    ),
    "evaluate": (["evaluate", "examples.jsonl", "--model", "sft"], "gr.evaluate('sft', 'examples.jsonl')"),
    "ground": (["ground", "test0.jpg", QUERY, "--model", "sft"], f"gr.load('sft').ground('test0.jpg', {QUERY!r})"),
}


def interfaces(folder: Path) -> pd.DataFrame:
    """Seconds for a new process, so with its imports and the loading of its model. No two share a run's folder."""
    rows: dict[tuple[str, int], dict[str, object]] = {}
    with TemporaryDirectory() as scratch:
        write_model(LOAD, Path(scratch, "model"))
        for size in SIZES:
            for interface in ("command", "python"):
                (place := Path(scratch, f"{interface}{size}")).mkdir()
                write_examples(replace(LOAD, prompts=size), place / "examples.jsonl")
                for job, (command, call) in JOBS.items():
                    python = ["-c", f"import georeason as gr; {call}"]
                    seconds = _seconds(python if interface == "python" else ["-m", "georeason.cli", *command], place)
                    row = rows.setdefault((job, size), {"job": job, "examples": size * sum(IMAGES.values())})
                    row[f"{interface}_s"] = seconds
                    print(f"{job}, {row['examples']} examples, {interface}: {seconds:.1f} s", flush=True)
    write_csv(table := pd.DataFrame(rows.values()), folder / "interfaces.csv")
    return table


def _seconds(arguments: list[str], folder: Path) -> float:
    started = time.perf_counter()
    process = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, check=False)
    if process.returncode:
        raise InputError(f"`python {' '.join(arguments)}` failed:\n{process.stderr[-2000:]}")
    return time.perf_counter() - started
