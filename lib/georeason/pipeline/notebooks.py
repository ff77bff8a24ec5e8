"""Running one notebook through papermill."""

import logging
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import papermill
from nbclient.exceptions import DeadKernelError
from traitlets.config import Config

from georeason.errors import InputError
from georeason.pipeline.runs import run_folder
from georeason.settings import Settings, project_root


def execute(name: str, parameters: dict[str, Any], settings: Settings, stages: Sequence[Path]) -> None:
    """Run a notebook, and give each of its stages a copy. Only a stage's own marker says that it finished."""
    root, suffix = project_root(), run_folder(settings, settings.backbone).name  # with variant and seed
    suffix += settings.ablation and f"-{settings.ablation}"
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
    except DeadKernelError:
        raise InputError(
            f"{name} was killed, most likely for lack of memory. Lower token_budget, and run again."
        ) from None
    except papermill.PapermillExecutionError as error:
        if error.ename == InputError.__name__:
            raise InputError(error.evalue) from None
        raise InputError(f"{name} failed with {error.ename}: {error.evalue}\nThe traceback is in {output}.") from None
    for folder in stages:
        if not (copy := folder / f"{name}.ipynb").exists():  # keep the one that did the work
            shutil.copy(output, copy)
