"""GeoSolver's data stage: problems of six tasks, in OUT/PROFILE/problems."""

from pathlib import Path

from georeason.data.examples import with_validation
from georeason.data.notes import Notes
from georeason.data.splits import Split
from georeason.demo.problems import generate_problems
from georeason.geosolver.tasks.posing import build_problems
from georeason.geosolver.tasks.problems import Problem, read_problems
from georeason.geosolver.tasks.released import locate_released, read_released
from georeason.geosolver.tasks.traces import instruction_for
from georeason.pipeline import sources
from georeason.runs.splits import Splits
from georeason.settings.combined import Settings
from georeason.settings.geosolver import ProblemsConfig
from georeason.support.errors import InputError


class Problems(Splits[Problem]):
    @property
    def classes(self) -> list[str]:
        return sorted({label.category for problem in self.train for label in problem.labels})

    @property
    def instruction(self) -> str:
        return instruction_for(self.train)


def prepare_problems(settings: Settings) -> Problems:
    """A user's file is read where it lies."""
    config, path = ProblemsConfig.of(settings), Path(settings.data)
    if sources.is_examples_file(config):
        problems = Problems.of(path, with_validation(read_problems(path)), settings)
    else:
        path = sources.data_stage(settings, "problems", config, _source)
        problems = Problems.of(path, read_problems(path), settings)
    if not problems.train or not problems.test:
        raise InputError(f"{path} has no problem whose split is {'test' if problems.train else 'train'}. Add some.")
    return problems


def _source(config: ProblemsConfig, images: Path, notes: Notes) -> sources.Source:
    if sources.is_generated(config):
        held_out = config.solver_test_scenes
        scenes: dict[Split, int] = {"train": config.solver_scenes, "val": held_out, "test": held_out}
        return sources.generated(lambda: generate_problems(images, scenes))
    if sources.is_nwpu(config):
        nwpu, chips = sources.labelled_nwpu(config, notes), (config.solver_chips, config.solver_held_out_chips)
        return nwpu.inputs, lambda: (with_validation(build_problems(nwpu.images, images, *chips)), nwpu.name)
    found = locate_released(Path(config.data) if config.data else None)
    sizes = config.solver_train_problems, config.solver_test_problems
    return {"content": found.content}, lambda: read_released(found, notes, *sizes)
