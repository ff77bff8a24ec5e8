"""The examples that stored runs were made from, found without running any stage."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from georeason.data.examples import Example, fingerprint, read_as_examples, read_examples, with_validation
from georeason.geosolver.tasks.problems import Problem
from georeason.pipeline.sources import EXAMPLES
from georeason.runs.folders import FINISHED, Run
from georeason.runs.splits import Data
from georeason.settings.combined import Settings
from georeason.settings.configs import DataConfig
from georeason.support.errors import InputError

DATA_STAGES = ("data", "queries", "problems")


def stored_data(settings: Settings, runs: Sequence[Run]) -> Data:
    """EAR's data as it stands, or an earlier one if the user has set what only that one has. `runs` are made on it."""
    chosen = settings.model_dump(mode="json", include=settings.typed.keys() & DataConfig.model_fields.keys())
    current = Run(settings.folder / "data")
    for stage in (current, *current.superseded()):
        if stage.finished and all(stage.record["settings"].get(name, value) == value for name, value in chosen.items()):
            examples = read_examples(path := stage.folder / EXAMPLES)
            try:
                content = fingerprint(examples)
            except OSError as error:
                raise InputError(f"{error.filename}, an image of {path}, is missing. Put it back.") from None
            latest = sorted(runs, key=lambda run: (run.folder / FINISHED).stat().st_mtime, reverse=True)
            renderings = (run.inputs.get("rendering", {}) for run in latest if run.inputs["data"] == content)
            return Data.shown(path, examples, next(renderings, {}), settings)
    raise InputError(f"{settings.folder} holds no data of these settings. Run notebooks 01 to 03 with them first.")


def tested_on(run: Run) -> tuple[Path, list[Example]] | None:
    """The file whose test examples the run predicted, and those. None if that data is gone, or has been edited."""
    if not (run.folder / "predictions.jsonl").exists():
        return None
    stages = [Run(run.profile_folder / stage) for stage in DATA_STAGES]
    made = [stage.folder / EXAMPLES for stage in (*stages, *(old for now in stages for old in now.superseded()))]
    kind = Problem if run.record["inputs"].get("stepwise") else Example
    for path in filter(Path.is_file, (run.folder / EXAMPLES, *made, Path(run.record["settings"]["data"]))):
        with suppress(InputError, OSError):  # another method's file, or one whose images are gone
            examples = read_as_examples(path, kind)
            test = [example for example in examples if example.split == "test"]
            if [example.id for example in test] == [prediction.id for prediction in run.predictions()]:
                as_trained = with_validation(examples) if kind is Problem and not Run(path.parent).begun else examples
                if fingerprint(as_trained) == run.record["inputs"]["data"]:
                    return path, test
    return None
