"""A stored run's test examples, found from its folder alone."""

from contextlib import suppress
from pathlib import Path

from georeason.data.examples import Example, fingerprint, read_as_examples, with_validation
from georeason.errors import InputError
from georeason.pipeline.runs import Run
from georeason.tasks.problems import Problem

DATA_STAGES = ("data", "queries", "problems")


def tested_on(run: Run) -> tuple[Path, list[Example]] | None:
    """The file whose test examples the run predicted, and those. None if that data is gone, or has been replaced."""
    if not (run.folder / "predictions.jsonl").exists():
        return None
    made = (run.profile_folder / stage / "examples.jsonl" for stage in DATA_STAGES)
    kind = Problem if run.record["inputs"].get("stepwise") else Example
    for path in (path for path in (*made, Path(run.record["settings"]["data"])) if path.is_file()):
        with suppress(InputError, OSError):  # another method's file, or one whose images are gone
            examples = read_as_examples(path, kind)
            test = [example for example in examples if example.split == "test"]
            if [example.id for example in test] == [prediction.id for prediction in run.predictions()]:
                own = with_validation(examples) if kind is Problem else examples
                if fingerprint(own) == run.record["inputs"]["data"]:
                    return path, test
    return None
