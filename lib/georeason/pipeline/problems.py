"""GeoSolver's data stage: problems of six tasks, in OUT/PROFILE/problems."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from georeason import team
from georeason.data.examples import check_images, fingerprint, with_validation, write_records
from georeason.data.notes import Notes
from georeason.data.splits import Split
from georeason.errors import InputError
from georeason.pipeline.data import is_nwpu, labelled_nwpu
from georeason.pipeline.runs import stage
from georeason.settings import Settings
from georeason.tasks.problems import Problem, read_problems
from georeason.tasks.sets import build_problems, generate_problems


@dataclass(frozen=True)
class Problems:
    path: Path
    train: list[Problem]
    val: list[Problem]
    test: list[Problem]
    fingerprint: str

    @property
    def classes(self) -> list[str]:
        return sorted({label.category for problem in self.train for label in problem.labels})


def prepare_problems(settings: Settings) -> Problems:
    """A user's file is read where it lies."""
    folder = settings.folder / "problems"
    if is_nwpu(settings) or (not settings.data and settings.generated):
        path, (inputs, make) = folder / "examples.jsonl", _source(settings, folder / "images")
        with stage(folder, inputs, settings) as run:
            if not run.finished:
                team.by_the_first(lambda: write_records(path, make()))
    elif not (path := Path(settings.data)).is_file():
        raise InputError("GeoSolver needs DATA to be a file of problems, or the NWPU folder. See docs/geosolver.md.")
    problems = with_validation(read_problems(path))
    check_images(problems, path)
    train, val, test = ([p for p in problems if p.split == split] for split in ("train", "val", "test"))
    if not train or not test:
        raise InputError(f"{path} has no problem whose split is {'test' if train else 'train'}. Add some.")
    return Problems(path, train, val, test, fingerprint(problems))


def _source(settings: Settings, images: Path) -> tuple[dict[str, Any], Callable[[], list[Problem]]]:
    if is_nwpu(settings):
        _, labelled, content = labelled_nwpu(settings, Notes())
        chips = settings.solver_chips, settings.solver_held_out_chips
        return {"content": content, "chips": chips}, lambda: build_problems(labelled, images, *chips)
    held_out = settings.solver_test_scenes
    scenes: dict[Split, int] = {"train": settings.solver_scenes, "val": held_out, "test": held_out}
    return {"scenes": scenes}, lambda: generate_problems(images, scenes)
