"""Running the notebooks through papermill, as `make reproduce-table2` does."""

import logging
import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import papermill
from traitlets.config import Config

from georeason.errors import InputError
from georeason.pipeline.preflight import preflight
from georeason.pipeline.runs import run_folder
from georeason.settings import Settings, load_settings, project_root

PAPER_COMMAND = "make reproduce-table2 PROFILE=paper DATA=examples.jsonl BACKBONES=qwen2.5-vl-3b"


def reproduce_table2(backbones: Sequence[str], parameters: dict[str, Any]) -> None:
    """Every backbone's settings and needs are checked before the first notebook starts."""
    sweep = [parameters | {"backbone": backbone} for backbone in backbones or [""]]
    plans = [load_settings(**values) for values in sweep]
    for settings in plans:
        preflight(settings)
    started, first = time.monotonic(), plans[0]
    execute("01_data_prep", sweep[0], first, [first.folder / "data"])
    for values, settings in zip(sweep, plans, strict=True):
        execute("02_sft", values, settings, [run_folder(settings, "baseline"), run_folder(settings, "sft")])
        execute("03_ear_grpo", values, settings, [run_folder(settings, "ear")])
    execute("07_tables_figures", sweep[0], first, [])
    print(f"Finished in {(time.monotonic() - started) / 60:.1f} minutes. Tables and figures are in {first.folder}.")
    if first.profile != "paper":
        print(f"These are not the paper's model or data. For its setting:\n  {PAPER_COMMAND}")


def execute(name: str, parameters: dict[str, Any], settings: Settings, stages: Sequence[Path]) -> None:
    """Run a notebook, and give each of its stages a copy. Only a stage's own marker says that it finished."""
    root, suffix = project_root(), run_folder(settings, settings.backbone).name  # with variant and seed
    output = settings.folder / "notebooks" / f"{name}-{suffix}.ipynb"
    output.parent.mkdir(parents=True, exist_ok=True)
    print(f"\n== {name} ({settings.profile}, {settings.backbone})", flush=True)
    logging.getLogger("papermill").setLevel(logging.ERROR)  # it would call our settings unknown parameters
    try:
        papermill.execute_notebook(
            root / "notebooks" / f"{name}.ipynb",
            output,
            parameters,
            cwd=root,
            config=Config({"KernelManager": {"transport_encryption": "auto"}}),
            progress_bar=False,
            stdout_file=sys.stdout,
            stderr_file=sys.stderr,
        )
    except papermill.PapermillExecutionError as error:
        if error.ename == InputError.__name__:
            raise InputError(error.evalue) from None
        raise InputError(f"{name} failed with {error.ename}: {error.evalue}\nThe traceback is in {output}.") from None
    for folder in stages:
        if not (copy := folder / f"{name}.ipynb").exists():  # keep the one that did the work
            shutil.copy(output, copy)
