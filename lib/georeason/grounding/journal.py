"""A batch's results as they come, in a hidden file beside its output, so that it resumes."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from georeason.data.images import image_digest
from georeason.data.north import north_turn
from georeason.grounding.results import Question, Result
from georeason.support.errors import InputError
from georeason.support.files import digest, explaining_a_full_disk, file_digest, held, write_text

FORMAT = 2


class _Entry(BaseModel):
    """A result with the digests of what it was made from; or, without one, the digest of an output that was written."""

    key: str  # of the question
    setting: str = ""  # the model and options
    image: str = ""
    result: Result | None = None


class Journal:
    """A result is reused only for the same model, options, question and image content."""

    def __init__(self, out: Path, setting: Any, questions: Sequence[Question]) -> None:
        self.out, self.path, self.setting = out, journal_path(out), digest(FORMAT, setting)
        content = cache(_content)  # taken before any is answered, so that a later change is never missed
        self._asked = dict[str, _Entry]()
        for question in questions:
            key = digest(question.model_dump() | {"image": question.image.resolve()})
            shown = "".join(map(content, question.all_images))
            self._asked[question.id] = _Entry(key=key, setting=self.setting, image=shown)
        self.entries, self.written = dict[str, _Entry](), set[str]()
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with suppress(ValidationError):  # a kill or a full disk cut it short
                entry = _Entry.model_validate_json(line)
                if entry.result:
                    self.entries[entry.key] = entry
                else:
                    self.written.add(entry.key)

    def has_answered(self, question: Question) -> bool:
        """Even if its image has changed since."""
        return self._asked[question.id].key in self.entries

    def get(self, question: Question) -> Result | None:
        asked = self._asked[question.id]
        entry = self.entries.get(asked.key)
        if entry and entry.result and (entry.setting, entry.image) == (asked.setting, asked.image):
            return entry.result.model_copy(update={"image": question.image})
        return None

    def add(self, question: Question, result: Result) -> None:
        entry = self._asked[question.id].model_copy(update={"result": result})
        self.entries[entry.key] = entry
        self._append(entry)

    def write_output(self, text: str) -> None:
        self._append(_Entry(key=hashlib.sha256(text.encode()).hexdigest()))
        write_text(self.out, text)

    def difference(self) -> str:
        """What would be lost if this job went on from the journal. More questions and changed images lose nothing."""
        if any(entry.setting != self.setting for entry in self.entries.values()):
            return "was written with another model, threshold, option or version of georeason"
        if lost := len(self.entries.keys() - {entry.key for entry in self._asked.values()}):
            return f"holds answers to {lost:,} queries that this command does not ask"
        return ""

    def _append(self, entry: _Entry) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write("\n" + entry.model_dump_json())


def journal_path(out: Path) -> Path:
    return out.with_name(f".{out.name}.journal")


def _content(image: Path) -> str:
    with suppress(InputError):  # a bad image is named when its turn comes
        return digest(image_digest(image), north_turn(image))
    return ""


@contextmanager
def journal_for(out: Path, setting: Any, questions: Sequence[Question], force: bool) -> Iterator[Journal]:
    """Unless `force`, an output is replaced only if it is as this job wrote it, and the job has not shrunk."""
    with held(out, "--out"), explaining_a_full_disk(out):
        journal = Journal(out, setting, questions)
        difference = journal.difference()
        if out.exists() and not force:
            edited = "" if file_digest(out) in journal.written else "exists, and is not as `georeason ground` left it"
            if cause := edited or difference:
                raise InputError(f"{out} {cause}. Choose another --out, or add --force to replace it.")
        if difference:  # start afresh, with what still holds
            kept = [(question, result) for question in questions if (result := journal.get(question))]
            journal.path.unlink()
            journal.entries.clear()
            for pair in kept:
                journal.add(*pair)
        yield journal
