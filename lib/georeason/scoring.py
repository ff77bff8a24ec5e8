"""Each kind of example has its own metrics."""

from collections.abc import Sequence
from pathlib import Path

from georeason.data.examples import Example, Prediction
from georeason.metrics import Estimate, grounding_tally, measure


def measure_any(path: Path, examples: Sequence[Example], predictions: Sequence[Prediction]) -> dict[str, Estimate]:
    """`examples` are some of those in `path`."""
    tasks = {example.task for example in examples}
    if tasks <= {"multi_entity", "grounding"}:
        own = measure(examples, predictions, grounding_tally) if "grounding" in tasks else {}
        return measure(examples, predictions) | own
    # Imported here, since sacrebleu would slow every `georeason score`.
    from georeason.tasks.problems import read_problems
    from georeason.tasks.scores import metric_name, task_rates

    chosen = {example.id for example in examples}
    rates = task_rates([problem for problem in read_problems(path) if problem.id in chosen], predictions)
    return {f"{task}_{metric_name(task)}": own.estimate for task, own in rates.items()}
