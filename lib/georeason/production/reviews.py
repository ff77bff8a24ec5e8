"""Step 4's decisions. Each is a file of its own, written at the click, so no restart or kill loses one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from georeason.boxes import Box
from georeason.data.examples import Example
from georeason.data.labels import Label
from georeason.errors import InputError, explain
from georeason.files import digest, file_digest, read_text, write_text
from georeason.production.candidates import Candidate

PASSES = (1, 2)


class Decision(BaseModel):
    format: Literal[1] = 1
    id: str
    accepted: bool
    query: str
    subject: Box
    objects: tuple[Label, ...]


class Reviews:
    """Decisions are found by the image's content, the expression and the subject, and so outlast a moved data set."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._keys = folder, dict[str, str]()

    def record(self, candidate: Candidate, number: int, decision: Decision) -> None:
        write_text(self._file(candidate.example, number), decision.model_dump_json(indent=1))

    def decision(self, candidate: Candidate, number: int) -> Decision | None:
        if not (self.folder / f"pass{number}").exists() or not (file := self._file(candidate.example, number)).exists():
            return None
        try:
            return Decision.model_validate_json(read_text(file))
        except ValidationError as error:
            raise InputError(f"{file}: {explain(error)}. Repair it, or remove it to review again.") from None

    def after(self, candidate: Candidate, passes: int = PASSES[-1]) -> Candidate | None:
        """The candidate as that many passes left it, or None if one of them rejected it."""
        decisions = [decision for number in PASSES[:passes] if (decision := self.decision(candidate, number))]
        if not decisions:
            return candidate
        if not all(decision.accepted for decision in decisions):
            return None
        last = decisions[-1]
        corrected = {"query": last.query, "entities": [{"role": "subject", "box": last.subject}]}
        example = candidate.example.model_copy(update=corrected)
        return replace(candidate, example=example, objects=last.objects, origin="review")

    def queue(self, candidates: Sequence[Candidate], number: int) -> Iterator[Candidate]:
        """What a pass looks at: test examples first. The second pass sees what the first accepted."""
        for candidate in sorted(candidates, key=lambda c: ("test", "val", "train").index(c.example.split)):
            if number == 1 or ((first := self.decision(candidate, 1)) and first.accepted):
                yield candidate

    def fingerprint(self) -> str:
        return digest(
            [(file.parent.name, file.name, file_digest(file)) for file in sorted(self.folder.glob("*/*.json"))]
        )

    def _file(self, example: Example, number: int) -> Path:
        if example.id not in self._keys:
            box = [float(value) for value in example.entities[0]["box"]]
            self._keys[example.id] = digest(file_digest(example.image), example.query, box)[:24]
        return self.folder / f"pass{number}" / f"{self._keys[example.id]}.json"
