"""Many questions as one job. It checks them first, goes on past a bad image, and resumes."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from georeason.data.geo import Georeference
from georeason.data.images import open_scene
from georeason.data.overwrites import image_files, refuse_overwrite
from georeason.data.rendering import unseen_kinds
from georeason.grounding.calibration import thresholds
from georeason.grounding.journal import Journal, journal_for, journal_path
from georeason.grounding.options import Options
from georeason.grounding.outputs import geojson, is_drawn, write_picture
from georeason.grounding.results import Question, Result
from georeason.pipeline.named_models import Model
from georeason.settings.geosolver import RULES_FILE
from georeason.support.batching import batches
from georeason.support.errors import InputError, raise_failures
from georeason.support.files import digest, read_text
from georeason.support.progress import Progress

if TYPE_CHECKING:
    from georeason.grounding.grounder import Grounder

PICTURES = (".png", ".jpg", ".jpeg")
AT_ONCE = 256  # questions that are read before their results are given out


@dataclass(frozen=True)
class Job:
    model: Model
    options: Options
    questions: Sequence[Question]  # whose ids differ
    out: Path | None = None
    pictures: Path | None = None
    force: bool = False
    sources: Sequence[Path] = ()  # the files that the questions were read from, and any other images of theirs

    def results(self) -> Iterator[Result]:
        """In order. The output is written with all that succeeded, and then any failures are raised."""
        self._check()
        results, failures, progress = list[Result](), dict[str, str](), Progress("Grounding", len(self.questions))
        journalling = journal_for(self.out, self._setting, self.questions, self.force) if self.out else nullcontext()
        with self.model.in_use(*self.sources), journalling as journal:
            known = {q.id: result for q in self.questions if journal and (result := journal.get(q))}
            self._check_pictures(journal)
            for batch in batches(self.questions, AT_ONCE):
                with redirect_stdout(sys.stderr):  # progress, which must not mix with the results
                    self._answer([q for q in batch if q.id not in known], known, failures, journal)
                    progress.advance(len(batch))
                answered = [(question, known[question.id]) for question in batch if question.id in known]
                for question, result in answered if self.pictures else ():
                    rendering = question.rendering | self.model.rendering
                    write_picture(self._picture(result.id), result, self.options.bands, rendering)
                results += (result for _, result in answered)
                yield from (result for _, result in answered)
            if journal and results:
                lines = (result.model_dump_json() + "\n" for result in results)
                journal.write_output(geojson(results) if self._is_geojson else "".join(lines))
        raise_failures(failures)

    def _answer(
        self, todo: list[Question], known: dict[str, Result], failures: dict[str, str], journal: Journal | None
    ) -> None:
        if not todo:
            return
        grounder = self._grounder
        try:
            for question, result in zip(todo, grounder.ground_all(todo), strict=True):
                known[question.id] = result
                if journal:
                    journal.add(question, result)
        except InputError as error:
            if len(self.questions) == 1:
                raise
            if len(todo) == 1:
                failures[todo[0].id] = str(error)
            else:  # halve what is left, until the bad image is alone
                for half in batches([q for q in todo if q.id not in known], (len(todo) + 1) // 2):
                    self._answer(list(half), known, failures, journal)

    @cached_property
    def _grounder(self) -> "Grounder":
        from transformers.utils.logging import disable_progress_bar

        from georeason.grounding.grounder import Grounder

        disable_progress_bar()
        without_rules = (question.image for question in self.questions if not question.rendering)
        if self.model.rendering and (unseen := unseen_kinds(without_rules, self.model.rendering)):
            print(unseen, file=sys.stderr)
        return Grounder(self.model, **dict(self.options))

    @property
    def _setting(self) -> tuple[object, ...]:
        """With a question and its image, all that decides a result."""
        run, options = self.model.run, self.options
        gains = read_text(path) if options.budget > 1 and run and (path := run.folder / RULES_FILE).exists() else ""
        return self.model.key, options, options.scale, thresholds(run, options), gains, version("georeason")

    @property
    def _is_geojson(self) -> bool:
        return bool(self.out and self.out.suffix.lower() == ".geojson")

    def _check(self) -> None:
        images = list(dict.fromkeys(image for q in self.questions for image in q.all_images))
        self._refuse_overwrites(images)
        if self.out and (self.out.suffix.lower() not in (".jsonl", ".json", ".geojson") or self.out.is_dir()):
            raise InputError(f"--out {self.out} must be a .jsonl or .geojson file. For a picture, use --picture.")
        if self.pictures and self.pictures.suffix.lower() in PICTURES and len(self.questions) > 1:
            count = len(self.questions)
            raise InputError(f"--picture {self.pictures} is one file, for {count} queries. Give a folder.")
        if len(images) == 1:
            with open_scene(images[0], self.options.bands):
                pass
        for image in images if self._is_geojson else ():
            Georeference.of(image)

    def _refuse_overwrites(self, images: Sequence[Path]) -> None:
        """What an earlier job wrote into a model's folder is no part of the model."""
        models = [
            *self.model.folders,
            self.options.prm,
            *(Path(name) for name in (self.options.segmenter, self.options.verifier) if name),
        ]
        if self.out and not self.out.is_dir():
            refuse_overwrite([self.out], chain(self.sources, image_files(images)))
            refuse_overwrite([] if journal_path(self.out).exists() else [self.out], models)
        pictures = [path for q in self.questions if self.pictures and (path := self._picture(q.id)).resolve().exists()]
        refuse_overwrite(pictures, chain(self.sources, image_files(images)), "--picture")
        refuse_overwrite((path for path in pictures if not is_drawn(path.resolve())), models, "--picture")

    def _check_pictures(self, journal: Journal | None) -> None:
        """A job that resumes may draw its own pictures again."""
        for question in self.questions if self.pictures and not self.force else ():
            path = self._picture(question.id)
            if path.resolve().exists() and not (journal and journal.has_answered(question) and is_drawn(path)):
                raise InputError(f"{path} exists. Choose another --picture, or add --force to replace it.")

    def _picture(self, name: str) -> Path:
        """An id is the user's text, so it never picks a folder."""
        assert self.pictures
        plain = re.sub(r"[^\w.-]+", "_", name)[:80].lstrip(".")
        in_folder = self.pictures / f"{plain}{'' if plain == name else '-' + digest(name)[:8]}.png"
        return self.pictures if self.pictures.suffix.lower() in PICTURES else in_folder
