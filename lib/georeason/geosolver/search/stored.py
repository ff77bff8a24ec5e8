"""The traces that a search run has stored."""

from pydantic import Field

from georeason.data.boxes import Box
from georeason.data.examples import Prediction
from georeason.geosolver.search.evidence import Judged
from georeason.geosolver.tasks.traces import read_reply
from georeason.runs.folders import Run
from georeason.runs.shards import shards
from georeason.support.files import read_json


class StoredTrace(Prediction):
    """A trace as it is stored. The last three count tokens, as in `Trace`."""

    ids: list[int]
    steps: list[float]
    score: float
    boxes: list[tuple[Box, float]] = Field(default_factory=list)  # each with its quality, by a second look
    likelihood: float  # the generator's mean log-probability
    generated: int
    verified: int
    distinct: int

    def judged(self, task: str) -> Judged:
        return Judged(read_reply(task, self), self.score, dict(self.boxes))


def budgets(largest: int) -> list[int]:
    return sorted({*(2**power for power in range(largest.bit_length())), largest})


def stored_traces(search: Run, name: str) -> tuple[dict[str, list[StoredTrace]], float]:
    """A strategy's traces by problem, and the seconds that it took."""
    found, seconds = dict[str, list[StoredTrace]](), 0.0
    for part in map(read_json, shards(search.folder / name, ".json")):
        found |= {traces[0]["id"]: [StoredTrace(**trace) for trace in traces] for traces in part["found"]}
        seconds += part["seconds"]
    return found, seconds


def rescored(run: Run) -> dict[str, list[list[float]]]:
    """Another reward model's step confidences in each sample, by problem."""
    parts = map(read_json, shards(run.folder / "steps", ".json"))
    return {name: steps for part in parts for name, steps in part.items()}
