"""A stage's folder: reused when finished, resumed when not, and never overwritten for other inputs."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from georeason import team
from georeason.data.examples import Prediction, read_predictions
from georeason.errors import InputError
from georeason.files import digest, explaining_a_full_disk, held, read_json, read_versioned, write_json
from georeason.settings import Settings

FORMAT = 1
RECORD, FINISHED = "run.json", "finished"
LIBRARIES = ("georeason", "torch", "transformers", "trl", "peft", "accelerate")
_held: set[Path] = set()  # stages ask for those before them again and again; reuse is said once


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def finished(self) -> bool:
        return (self.folder / FINISHED).exists()

    @property
    def record(self) -> dict[str, Any]:
        path = self.folder / RECORD
        if not path.is_file():
            raise InputError(
                f"{self.folder} is not a run: it has no {RECORD}. Give a folder such as runs/BACKBONE/ear."
            )
        return read_versioned(path, FORMAT)

    @property
    def key(self) -> str:
        """Stands for all that this run was made from."""
        return digest(self.record["inputs"])

    def finished_with(self, inputs: Mapping[str, Any]) -> bool:
        return self.finished and self.key == digest(inputs)

    @property
    def profile_folder(self) -> Path:
        return next((parent.parent for parent in self.folder.parents if parent.name == "runs"), self.folder.parent)

    @property
    def adapter(self) -> Path:
        return self.folder / "adapter"

    @property
    def log(self) -> list[dict[str, float]]:
        return read_json(self.folder / "log.json")

    def predictions(self, name: str = "predictions") -> list[Prediction]:
        return read_predictions(self.folder / f"{name}.jsonl")


@contextmanager
def stage(folder: Path, inputs: Mapping[str, Any], settings: Settings) -> Iterator[Run]:
    """Hold `folder` for these inputs. The block does the work unless the run is `finished`."""
    run, lock = Run(folder), ExitStack()

    def begin() -> bool:
        """Whether there is work to do. Any number of processes may read a finished run."""
        if not run.finished_with(inputs):
            lock.enter_context(held(folder, "OUT"))
            _claim(run, inputs, settings)
        return not run.finished

    def end() -> None:
        if working:
            (folder / FINISHED).touch()
        if run.finished:
            shutil.rmtree(folder / "checkpoints", ignore_errors=True)

    with lock, explaining_a_full_disk(folder):
        working = team.by_the_first(begin)
        if not working and folder not in _held:
            print(f"Reusing {folder}")
        _held.add(folder)
        yield run
        team.by_the_first(end)


def model_run(folder: Path | str) -> Run:
    """A finished run that has a model, or an exported one."""
    run = Run(Path(folder).expanduser().resolve())
    if not {"checkpoint", "instruction"} <= run.record.get("inputs", {}).keys():
        raise InputError(f"{run.folder} is a stage that holds no model. Give a folder such as runs/BACKBONE/ear.")
    if not run.finished:
        raise InputError(f"{run.folder} has not finished. Run its stage again: it resumes.")
    return run


def _claim(run: Run, inputs: Mapping[str, Any], settings: Settings) -> None:
    def shelf(key: str) -> Path:
        return run.folder.parent / "superseded" / f"{run.folder.name}-{key[:12]}"

    if (run.folder / RECORD).exists():
        if run.key == digest(inputs):
            return
        old, aside = run.record["inputs"], shelf(run.key)
        changed = ", ".join(
            sorted(name for name in {*old, *inputs} if digest(old.get(name)) != digest(inputs.get(name)))
        )
        aside.parent.mkdir(exist_ok=True)
        run.folder.rename(aside)
        print(f"{run.folder} was made with other inputs ({changed}). It is kept as {aside}.")
    elif any(not path.name.startswith(".") for path in run.folder.glob("*")):
        raise InputError(f"{run.folder} holds files that georeason did not write. Move them, or choose another OUT.")
    if shelf(digest(inputs)).exists():
        shutil.rmtree(run.folder, ignore_errors=True)  # at most a scratch file that a kill left
        shelf(digest(inputs)).rename(run.folder)
    else:
        versions = {name: version(name) for name in LIBRARIES}
        record = {
            "format": FORMAT,
            "inputs": inputs,
            "settings": settings.model_dump(mode="json"),
            "versions": versions,
        }
        write_json(run.folder / RECORD, record)


def comes_after(notebook: str, *folders: Path) -> None:
    """Say which notebook these stages belong to, if one of them has not finished."""
    if not all(Run(folder).finished for folder in folders):
        print(f"Run notebook {notebook} first, to see its steps. It has not finished, so its stages now run here.")


def run_folder(settings: Settings, name: str) -> Path:
    """OUT/PROFILE/runs/BACKBONE/STAGE. All seeds share the stages that train nothing."""
    seed = (
        f"seed{settings.seed}"
        if settings.seed and name not in ("baseline", "check", "start", "rewards", "process")
        else ""
    )
    parts = [name, settings.ablation if name.startswith(("ear", "round")) else "", settings.variant, seed]
    return settings.folder / "runs" / settings.backbone / "-".join(filter(None, parts))
