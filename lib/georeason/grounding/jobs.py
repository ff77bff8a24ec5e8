"""Many questions as one job. It checks them first, goes on past a bad image, and resumes."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from georeason.batching import batches
from georeason.data.geo import Georeference
from georeason.data.images import open_scene
from georeason.errors import InputError, raise_failures
from georeason.files import digest
from georeason.grounding.calibration import thresholds
from georeason.grounding.journal import Journal, journal_for
from georeason.grounding.options import Options
from georeason.grounding.outputs import geojson, write_picture
from georeason.grounding.results import Question, Result
from georeason.pipeline.runs import Run
from georeason.progress import Progress

if TYPE_CHECKING:
    from georeason.grounding.grounder import Grounder

PICTURES = (".png", ".jpg", ".jpeg")
AT_ONCE = 256  # questions that are read before their results are given out


@dataclass(frozen=True)
class Job:
    run: Run
    options: Options
    questions: Sequence[Question]
    out: Path | None = None
    pictures: Path | None = None
    force: bool = False

    def results(self) -> Iterator[Result]:
        """In order. The output is written with all that succeeded, and then any failures are raised."""
        self._check()
        setting = self.run.key, self.options, self.options.scale, thresholds(self.run, self.options)
        results, failures, progress = [], dict[str, str](), Progress("Grounding", len(self.questions))
        with journal_for(self.out, setting, self.questions, self.force) if self.out else nullcontext() as journal:
            known = {q: result for q in self.questions if journal and (result := journal.get(q))}
            self._check_pictures([question for question in self.questions if question not in known])
            for batch in batches(self.questions, AT_ONCE):
                with redirect_stdout(sys.stderr):  # progress, which must not mix with the results
                    self._answer([question for question in batch if question not in known], known, failures, journal)
                    progress.advance(len(batch))
                results += (own := [known[question] for question in batch if question in known])
                for result in own if self.pictures else ():
                    write_picture(self._picture(result.id), result, self.options.bands)
                yield from own
            if journal and results:
                lines = (result.model_dump_json() + "\n" for result in results)
                journal.write_output(geojson(results) if self._is_geojson else "".join(lines))
        raise_failures(failures)

    def _answer(
        self, todo: list[Question], known: dict[Question, Result], failures: dict[str, str], journal: Journal | None
    ) -> None:
        if not todo:
            return
        grounder = self._grounder
        try:
            for question, result in zip(todo, grounder.ground_all(todo), strict=True):
                known[question] = result
                if journal:
                    journal.add(question, result)
        except InputError as error:
            if len(self.questions) == 1:
                raise
            if len(todo) == 1:
                failures[todo[0].id] = str(error)
            else:  # halve what is left, until the bad image is alone
                for half in batches([q for q in todo if q not in known], (len(todo) + 1) // 2):
                    self._answer(list(half), known, failures, journal)

    @cached_property
    def _grounder(self) -> "Grounder":
        from transformers.utils.logging import disable_progress_bar

        from georeason.grounding.grounder import Grounder

        disable_progress_bar()
        return Grounder(self.run.folder, **dict(self.options))

    @property
    def _is_geojson(self) -> bool:
        return bool(self.out and self.out.suffix.lower() == ".geojson")

    def _check(self) -> None:
        if self.out and (self.out.suffix.lower() not in (".jsonl", ".json", ".geojson") or self.out.is_dir()):
            raise InputError(f"--out {self.out} must be a .jsonl or .geojson file. For a picture, use --picture.")
        images = list(dict.fromkeys(question.image for question in self.questions))
        if len(images) == 1:
            with open_scene(images[0], self.options.bands):
                pass
        for image in images if self._is_geojson else ():
            Georeference.of(image)

    def _check_pictures(self, todo: Sequence[Question]) -> None:
        if self.pictures and self.pictures.suffix.lower() in PICTURES and len(self.questions) > 1:
            raise InputError(
                f"--picture {self.pictures} is one file, for {len(self.questions)} queries. Give a folder."
            )
        images = {question.image.resolve() for question in self.questions}
        for path in (self._picture(question.id) for question in todo if self.pictures):
            if path.exists() and (not self.force or path.resolve() in images):
                raise InputError(f"{path} exists. Choose another --picture, or add --force if it is not an input.")

    def _picture(self, name: str) -> Path:
        """An id is the user's text, so it never picks a folder."""
        assert self.pictures
        plain = re.sub(r"[^\w.-]+", "_", name)[:80].lstrip(".")
        own = self.pictures / f"{plain}{'' if plain == name else '-' + digest(name)[:8]}.png"
        return self.pictures if self.pictures.suffix.lower() in PICTURES else own
