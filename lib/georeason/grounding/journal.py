"""A batch's results as they come, in a hidden file beside its output, so that it resumes."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from georeason.errors import InputError
from georeason.files import digest, explaining_a_full_disk, file_digest, held, write_text
from georeason.grounding.results import Question, Result

FORMAT = 1


class _Entry(BaseModel):
    key: str
    result: Result | None = None  # without one, the key is the digest of an output that was written


class Journal:
    """A result is reused only for the same model, options, question and image file."""

    def __init__(self, out: Path, setting: Any) -> None:
        self.path, self.setting, self.results = out.with_name(f".{out.name}.journal"), setting, dict[str, Result]()
        self.out, self.written = out, set[str]()
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with suppress(ValidationError):  # a kill or a full disk cut it short
                entry = _Entry.model_validate_json(line)
                if entry.result:
                    self.results[entry.key] = entry.result
                else:
                    self.written.add(entry.key)

    def key(self, question: Question) -> str:
        facts = question.image.stat() if question.image.exists() else None
        return digest(FORMAT, self.setting, question, facts and (facts.st_size, facts.st_mtime_ns))

    def get(self, question: Question) -> Result | None:
        return self.results.get(self.key(question))

    def add(self, question: Question, result: Result) -> None:
        self.results[key := self.key(question)] = result
        self._append(_Entry(key=key, result=result))

    def write_output(self, text: str) -> None:
        self._append(_Entry(key=hashlib.sha256(text.encode()).hexdigest()))
        write_text(self.out, text)

    def _append(self, entry: _Entry) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write("\n" + entry.model_dump_json())


@contextmanager
def journal_for(out: Path, setting: Any, questions: Sequence[Question], force: bool) -> Iterator[Journal]:
    """Unless `force`, an output is replaced only if it is as this job wrote it, and the job has not shrunk."""
    with held(out, "--out"), explaining_a_full_disk(out):
        journal = Journal(out, setting)
        extends = set(map(journal.key, questions)) >= journal.results.keys()
        if out.exists() and not force and not (extends and file_digest(out) in journal.written):
            raise InputError(f"{out} exists, and is not from this job. Choose another --out, or add --force.")
        if not extends:  # start afresh, with what still holds
            kept = [(question, result) for question in questions if (result := journal.get(question))]
            journal.path.unlink()
            journal.results.clear()
            for pair in kept:
                journal.add(*pair)
        yield journal
