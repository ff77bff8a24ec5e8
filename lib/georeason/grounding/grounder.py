"""A model, asked about any image."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from georeason.data.answers import Entity, parse_answer, parse_leniently, reasoning_of
from georeason.data.boxes import Box, whole
from georeason.data.examples import Task
from georeason.data.images import image_size, is_picture, open_scene
from georeason.data.in_memory import AnyImage, as_file
from georeason.data.north import north_turn
from georeason.data.turns import Turned, turn_box, turn_size, undoing
from georeason.geosolver.look.verifier import SecondLook, is_look
from georeason.geosolver.prm import GeoPRM
from georeason.geosolver.solver import Solver
from georeason.geosolver.tasks.chats import task_asked
from georeason.grounding import windows
from georeason.grounding.calibration import thresholds
from georeason.grounding.every_object import every_object, mended
from georeason.grounding.matches import WindowPrediction, distinct_subjects, matches
from georeason.grounding.options import Options
from georeason.grounding.outlines import with_masks
from georeason.grounding.questions import checked_question
from georeason.grounding.results import Match, Question, Result, kind_of
from georeason.grounding.search import Search
from georeason.grounding.window_predictor import WindowInput, WindowPredictor, reply_of
from georeason.pipeline.evaluation import image_sides
from georeason.pipeline.geosolver.look import load_verifier
from georeason.pipeline.named_models import READING, Model, find_model
from georeason.remotezero.contrastive import ContrastiveVerifier
from georeason.remotezero.segmenter import Segmenter
from georeason.runs.folders import Run, model_run
from georeason.support.batching import batches
from georeason.support.errors import InputError
from georeason.support.progress import Progress

WHOLE = 1.5  # an image of up to this many windows a side is scaled down and seen whole
BEST, ROUNDS = 3, 3  # further windows are read around the best matches, which may bring up others
CACHE_GIB = 0.25
PIXELS_AT_ONCE = 4096**2  # of the different images in a batch


class Grounder:
    """What `georeason.load` returns. The keywords are the fields of `Options`, and the settings of `find_model`."""

    def __init__(self, model: Model | Run | Path | str, **options: object) -> None:
        self.model = find_model(model, **{name: options.pop(name) for name in READING if name in options})
        self.options = Options.checked(options)
        search = Search.of(self.model.run, self.options)
        judge = model_run(self.options.prm) if self.options.prm else None
        moves_boxes = judge and self.options.verifier and is_look(judge)
        prm = load_verifier(judge) if judge and (search.verifies or moves_boxes) else None
        self.policy = self.model.load()
        if isinstance(prm, GeoPRM) and not isinstance(self.policy, Solver):
            raise InputError("GeoPRM judges steps, which this model does not write. Give a GeoSolver run, or no --prm.")
        for policy in (self.policy, *([prm.solver] if isinstance(prm, GeoPRM) else ())):
            policy.vision.keep_only(CACHE_GIB)
        if search.notice:
            print(search.notice, file=sys.stderr)
        self.predict = WindowPredictor(self.policy, search, prm if search.verifies else None)
        self.look = prm if isinstance(prm, SecondLook) else None
        self.thresholds = thresholds(self.model.run, self.options)
        name = self.options.verifier
        self.verifier = ContrastiveVerifier(name, side=self.options.verifier_side) if name else None

    @cached_property
    def side(self) -> int:
        """Of a window. By default it shows objects as large as training did, but is never scaled up."""
        return self.options.window or max(self._unscaled_side, self._trained_sides.get("median", 0))

    @property
    def at_once(self) -> int:
        return self.policy.questions_at_once(self.options.budget)

    def ground(self, image: AnyImage | list[AnyImage], query: str) -> Result:
        """Find what the query describes. A scene that is too large to see whole is read in windows."""
        return self.ask(image, query, "grounding")

    def ask(self, image: AnyImage | list[AnyImage], question: str, task: Task | None = None) -> Result:
        """A count, a caption or another answer in words, in `answer`. Without `task`, the wording says which.

        A list of images, such as before and after, is shown in its order. Boxes are in the last.
        """
        if not question.strip():
            raise InputError("The query is empty. Say what to find, or what to answer.")
        fields = {"query": question, "task": task or task_asked(question), "verbatim": task != "grounding"}
        if not (images := list(image) if isinstance(image, list | tuple) else [image]):
            raise InputError("The list of images is empty. Give one image or more.")
        with ExitStack() as files:
            *earlier, path = (files.enter_context(as_file(each)) for each in images)
            asked = checked_question("The query", id=path.name, image=path, earlier_images=earlier, **fields)
            return next(self.ground_all([asked]))

    def ground_all(self, questions: Sequence[Question]) -> Iterator[Result]:
        """In order. Images that are seen whole are answered in batches, and a scene is opened once for its queries."""
        for scene, run in groupby(questions, lambda q: None if self._is_whole(q) else (q.image, _turn(q))):
            asked = list(run)
            if scene:
                with self._opened(asked[0], scene[1]) as view:
                    yield from (self._in_windows(question, view) for question in asked)
            else:
                for batch in self._batches(asked):
                    yield from self._whole(batch)

    @cached_property
    def _unscaled_side(self) -> int:
        return min(self.policy.vision.encode([Image.new("RGB", (2048, 2048))])[0].resized)

    @cached_property
    def _trained_sides(self) -> dict[str, int]:
        return image_sides(self.model.run)

    def _is_whole(self, question: Question) -> bool:
        """Only a subject can be looked for in windows: a count or a caption is of the whole image.

        Several images are seen whole too, since they need not show the same ground in the same pixels.
        """
        if self.verifier and question.points and not question.earlier_images:
            return False  # even a small image is asked again and again
        side = max(image_size(question.image))
        if (
            not question.points
            or question.earlier_images
            or side <= (self.options.window or WHOLE * self._unscaled_side)
        ):
            return True
        return not self.options.window and side <= max(WHOLE * self.side, self._trained_sides.get("largest", 0))

    @contextmanager
    def _opened(self, question: Question, turn: int = 0) -> Iterator[Turned]:
        with open_scene(question.image, self.options.bands, question.rendering | self.model.rendering) as scene:
            yield Turned(scene, turn)

    def _batches(self, questions: Sequence[Question]) -> Iterator[list[Question]]:
        batch, pixels = list[Question](), dict[Path, int]()
        for question in questions:
            added = 0 if question.image in pixels else prod(image_size(question.image))
            if batch and (len(batch) == self.at_once or (added and sum(pixels.values()) + added > PIXELS_AT_ONCE)):
                yield batch
                batch, pixels = [], {}
            batch.append(question)
            pixels[question.image] = prod(image_size(question.image))
        yield batch

    def _whole(self, questions: Sequence[Question]) -> Iterator[Result]:
        """Each image is decoded once, however many questions it has."""
        with TemporaryDirectory() as folder:
            shown, inputs, turns = dict[tuple[Path, int], Path](), [], list(map(_turn, questions))
            for question, turn in zip(questions, turns, strict=True):
                files = []
                for image in question.all_images:
                    alone = question.model_copy(update={"image": image})
                    if (key := (image, _turn(alone))) not in shown:
                        shown[key] = self._as_shown(alone, key[1], Path(folder, f"{len(shown)}.bmp"))
                    files.append(shown[key])
                window = whole(turn_size(image_size(question.image), turn))
                inputs.append(WindowInput(files[-1], window, question, self._is_strict(question), tuple(files[:-1])))
            predictions = self.predict(inputs)
        for question, turn, prediction in zip(questions, turns, predictions, strict=True):
            yield self._result(question, turn, [prediction], [prediction] if prediction.entities else [])

    def _is_strict(self, question: Question) -> bool:
        """Then `georeason score` gives the figures of `georeason evaluate`."""
        return question.labelled and self.options.budget == 1 and not self.options.masks

    def _as_shown(self, question: Question, turn: int, copy: Path) -> Path:
        if is_picture(question.image) and not turn and not self.options.bands:
            return question.image
        with self._opened(question, turn) as view:
            view.crop(whole(view.size)).save(copy)
        return copy

    def _in_windows(self, question: Question, view: Turned) -> Result:
        if self.verifier:
            read = partial(self._read, question=question)
            said, objects = every_object(view, self.side, question.query, read, self.verifier)
            objects = mended(objects, view, self.side, question.query, self.look) if self.look else objects
            return self._result(question, view.turn, said, objects)
        predictions = self._read(view, windows.grid(view.size, self.side), question)
        found, seen = matches(predictions, self.side), {prediction.window for prediction in predictions}
        for _ in range(ROUNDS):
            closer = (box for match in found[:BEST] for box in windows.around(match.extent, view.size, self.side))
            if fresh := [box for box in dict.fromkeys(closer) if box not in seen]:
                seen.update(fresh)
                found = matches(predictions := predictions + self._read(view, fresh, question), self.side)
        return self._result(question, view.turn, predictions, distinct_subjects(found, self.side))

    def _read(self, view: Turned, boxes: Sequence[Box], question: Question) -> list[WindowPrediction]:
        """A window of one colour is passed over: it is nodata."""
        progress, predictions = Progress(f"Windows of {question.image.name}", len(boxes)), []
        for batch in batches(boxes, min(self.at_once, max(1, PIXELS_AT_ONCE // self.side**2))):
            with TemporaryDirectory() as folder:
                inputs = list[WindowInput]()
                for box in batch:
                    if (pixels := view.crop(box)).getcolors(1) is None:
                        pixels.save(path := Path(folder, f"{len(inputs)}.bmp"))
                        inputs.append(WindowInput(path, box, question))
                predictions += self.predict(inputs)
            progress.advance(len(batch))
        return predictions

    def _result(
        self, question: Question, turn: int, predictions: list[WindowPrediction], found: list[WindowPrediction]
    ) -> Result:
        """The predictions are of the image after this turn. The result is in the file's own pixels."""
        size = turn_size(image_size(question.image), turn)
        shown = next(iter(found or predictions), WindowPrediction(whole(size), [], 0.0, ""))
        calibrated = self.thresholds.get(kind_of(len(predictions)), 0.0) if question.points else 0.0
        threshold = calibrated if self.options.threshold is None else self.options.threshold
        kept = [match for match in found[: None if self.options.all else 1] if match.confidence >= threshold]
        if question.points:
            parse = parse_answer if len(predictions) == 1 and self._is_strict(question) else parse_leniently
            not_here = not predictions or any(parse(prediction.completion).no_target for prediction in predictions)
            words, answered = "", bool(found) or not_here
        else:
            reply = reply_of(question, shown)
            words, answered = reply.text if reply else "", reply is not None
        best, *others = (_match(prediction, size, turn) for prediction in kept or [replace(shown, entities=[])])
        fields = dict(best) | question.model_dump(include={"id", "image", "query"})
        fields |= {"completion": shown.completion, "answer": words, "windows": len(predictions), "others": others}
        if words == best.reasoning:  # a reply without tags is all answer
            fields["reasoning"] = ""
        result = Result.model_validate(fields | {"found": bool(kept or words) if answered else None})
        if self.options.masks and kept:
            with self._opened(question) as scene:
                return with_masks(result, scene, self._segmenter)
        return result

    @cached_property
    def _segmenter(self) -> Segmenter:
        return Segmenter(self.options.segmenter)


def _turn(question: Question) -> int:
    """North is up, so that "above" means north. An example's words were written for its image as it is stored."""
    return 0 if question.labelled else north_turn(question.image)


def _match(prediction: WindowPrediction, size: tuple[int, int], turn: int) -> Match:
    def in_file(box: Box) -> Box:
        return turn_box(box, size, undoing(turn))

    entities = [Entity(role=entity["role"], box=in_file(entity["box"])) for entity in prediction.entities]
    reasoning, window = reasoning_of(prediction.completion), in_file(prediction.window)
    return Match(entities=entities, reasoning=reasoning, confidence=prediction.confidence, window=window)


def load(model: Run | Path | str, **options: object) -> Grounder:
    """A run, an export, a checkpoint's folder or a Hub name, ready to `ground` and `ask`. See docs/imagery.md."""
    return Grounder(model, **options)
