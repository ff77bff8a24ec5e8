"""A trained run, asked about any image."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path

from PIL import Image

from georeason.answers import parse_answer, reasoning_of
from georeason.batching import batches
from georeason.boxes import Box, whole
from georeason.data.images import Scene, image_size, open_scene
from georeason.errors import InputError
from georeason.grounding import windows
from georeason.grounding.calibration import thresholds
from georeason.grounding.looking import Looker, Sight
from georeason.grounding.matches import Look, distinct_subjects, matches
from georeason.grounding.options import Options
from georeason.grounding.outlines import with_masks
from georeason.grounding.results import Match, Question, Result, kind_of
from georeason.pipeline.models import load_policy
from georeason.pipeline.prm import load_prm
from georeason.pipeline.runs import model_run
from georeason.progress import Progress
from georeason.segmenter import Segmenter
from georeason.solver import Solver

WHOLE = 1.5  # an image of up to this many windows a side is scaled down and seen whole
LEADERS, ROUNDS = 3, 3  # the best matches get closer looks, which may bring up others
CACHE_GIB = 0.25


class Grounder:
    """`Grounder(run).ground(image, query)`. The keywords are the fields of `Options`."""

    def __init__(self, run: Path | str, **options: object) -> None:
        self.run, self.options = model_run(run), Options.checked(options)
        prm = load_prm(model_run(self.options.prm)) if self.options.prm else None
        self.policy = load_policy(self.run.folder)
        if prm and not isinstance(self.policy, Solver):
            raise InputError(f"GeoPRM judges steps, which {run} does not write. Give a GeoSolver run, or no GeoPRM.")
        for policy in (self.policy, *([prm.solver] if prm else ())):
            policy.vision.keep_only(CACHE_GIB)
        self.look = Looker(self.policy, self.options.budget, prm)
        self.thresholds = thresholds(self.run, self.options)

    @cached_property
    def side(self) -> int:
        """Of a window. By default it is the largest square that the model sees without scaling."""
        return self.options.window or min(self.policy.vision.encode([Image.new("RGB", (2048, 2048))])[0].resized)

    def ground(self, image: Path | str, query: str) -> Result:
        if not query.strip():
            raise InputError("The query is empty. Say what to find.")
        return next(self.ground_all([Question(id=Path(image).name, image=Path(image), query=query)]))

    def ground_all(self, questions: Sequence[Question]) -> Iterator[Result]:
        """In order. Images that are seen whole are answered in batches."""
        for small, run in groupby(questions, lambda question: self._is_whole(image_size(question.image))):
            for batch in batches(list(run), self.at_once if small else 1):
                yield from self._whole(batch) if small else map(self._in_windows, batch)

    @property
    def at_once(self) -> int:
        return self.policy.questions_at_once(self.options.budget)

    def _is_whole(self, size: tuple[int, int]) -> bool:
        return max(size) <= (self.options.window or WHOLE * self.side)

    def _whole(self, questions: Sequence[Question]) -> Iterator[Result]:
        sights = []
        for question in questions:
            with open_scene(question.image, self.options.bands) as scene:
                sights.append(Sight(scene.crop(box := whole(scene.size)), box, question.query))
        for question, sight, look in zip(questions, sights, self.look(sights), strict=True):
            yield self._result(question, sight.pixels, [look], [look] if look.entities else [])

    def _in_windows(self, question: Question) -> Result:
        with open_scene(question.image, self.options.bands) as scene:
            looks = self._read(scene, windows.grid(scene.size, self.side), question)
            found, seen = matches(looks, self.side), {look.window for look in looks}
            for _ in range(ROUNDS):
                closer = (
                    box for match in found[:LEADERS] for box in windows.around(match.extent, scene.size, self.side)
                )
                if fresh := [box for box in dict.fromkeys(closer) if box not in seen]:
                    seen.update(fresh)
                    found = matches(looks := looks + self._read(scene, fresh, question), self.side)
            return self._result(question, scene, looks, distinct_subjects(found, self.side))

    def _read(self, scene: Scene, boxes: Sequence[Box], question: Question) -> list[Look]:
        """A window of one colour is passed over: it is nodata."""
        progress, looks = Progress(f"Windows of {question.image.name}", len(boxes)), []
        for batch in batches(boxes, self.at_once):
            sights = (Sight(scene.crop(box), box, question.query) for box in batch)
            looks += self.look([sight for sight in sights if sight.pixels.getcolors(1) is None])
            progress.advance(len(batch))
        return looks

    def _result(self, question: Question, scene: Scene, looks: list[Look], found: list[Look]) -> Result:
        threshold = (
            self.thresholds.get(kind_of(len(looks)), 0.0) if self.options.threshold is None else self.options.threshold
        )
        kept = [_match(look) for look in found[: None if self.options.all else 1] if look.confidence >= threshold]
        shown = next(iter(found or looks), Look(whole(scene.size), [], 0.0, ""))
        answered = bool(found) or not looks or any(parse_answer(look.completion).no_target for look in looks)
        fields = dict(_match(shown)) | question.model_dump(include={"id", "image", "query"})
        fields |= {"completion": shown.completion, "windows": len(looks), "found": bool(kept) if answered else None}
        result = Result.model_validate(fields | ({"others": kept[1:]} if kept else {"entities": []}))
        return with_masks(result, scene, self._segmenter) if self.options.masks and kept else result

    @cached_property
    def _segmenter(self) -> Segmenter:
        return Segmenter(self.options.segmenter)


def _match(look: Look) -> Match:
    reasoning = reasoning_of(look.completion)
    return Match(entities=look.entities, reasoning=reasoning, confidence=look.confidence, window=look.window)
