"""Every object of one kind in a scene, from a model that gives one box for a window and may never say "not here".

A verifier checks the crop of each box. A window whose box passes is asked again, with all that is found painted over.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from PIL import Image, ImageStat

from georeason.data.answers import Entity
from georeason.data.boxes import Box, intersection, is_valid, remap, whole, zoom
from georeason.data.turns import Turned
from georeason.geosolver.look.head import word_ids
from georeason.geosolver.look.verifier import SecondLook, Shown
from georeason.grounding.calibration import PASSES
from georeason.grounding.matches import WindowPrediction, among_found, merged_subjects
from georeason.grounding.windows import grid
from georeason.remotezero.reward import DEFAULTS, Verifier, crop
from georeason.rewards.crop import window
from georeason.support.batching import batches

MAX_ASKS = 4  # of one window
PAINTED = 1.3  # of a box's sides, or the wing of an aircraft would be found as another
EDGE = 0.02  # of a window's side
CROPS_AT_ONCE = 64
SURROUNDINGS = 1.5  # of a box's sides, on each side: room for it to move, and for its crop
Read = Callable[[Turned, Sequence[Box]], list[WindowPrediction]]


@dataclass(frozen=True)
class PaintedOver(Turned):
    """Each of `boxes` is filled with the median colour of its surroundings."""

    boxes: Sequence[Box] = ()

    def crop(self, box: Box) -> Image.Image:
        pixels = super().crop(box)
        for x1, y1, x2, y2 in (intersection(hidden, box) for hidden in self.boxes):
            if is_valid(part := (round(x1 - box[0]), round(y1 - box[1]), round(x2 - box[0]), round(y2 - box[1]))):
                around = pixels.crop(intersection(zoom(part, 2), whole(pixels.size)))
                pixels.paste(tuple(ImageStat.Stat(around).median), part)
        return pixels


def every_object(
    view: Turned, side: int, query: str, read: Read, verifier: Verifier
) -> tuple[list[WindowPrediction], list[WindowPrediction]]:
    """All the windows' predictions, and the objects, best first. If there is none, the likeliest box."""
    todo, latest = grid(view.size, side), dict[Box, WindowPrediction]()
    predictions, found = list[WindowPrediction](), list[WindowPrediction]()
    for _ in range(MAX_ASKS):
        left = PaintedOver(view.scene, view.turn, [zoom(match.extent, PAINTED) for match in found])
        said = [p for some in batches(read(left, todo), CROPS_AT_ONCE) for p in _verified(some, left, query, verifier)]
        predictions += said
        passed = [prediction for prediction in predictions if prediction.confidence >= PASSES]
        found = merged_subjects([p for p in passed if not _is_cut(p, view.size, side)], side)
        latest |= {p.window: p for p in said if p.confidence >= PASSES}
        if not (todo := [p.window for p in among_found(list(latest.values()), found, side)]):
            break
        latest = {box: latest[box] for box in sorted(latest.keys() - todo)}
    others = sorted((p for p in predictions if p.entities), key=lambda p: -p.confidence)
    return predictions, found or others[:1]


def mended(
    found: Sequence[WindowPrediction], view: Turned, side: int, query: str, look: SecondLook
) -> list[WindowPrediction]:
    """With each box where a second look moves it. Boxes around parts of one object may so become one."""
    moved, words = list[WindowPrediction](), word_ids(query, query)
    for some in batches(found, CROPS_AT_ONCE):
        parts = [window(match.extent, view.size, SURROUNDINGS) or whole(view.size) for match in some]
        chips = [view.crop(part) for part in parts]
        boxes = [
            Shown(chip, chip.size, remap(match.extent, part, whole(chip.size)), words)
            for match, part, chip in zip(some, parts, chips, strict=True)
        ]
        features, _ = look.crops([(each.image, each.box) for each in boxes])
        for match, part, each, better in zip(some, parts, boxes, look.moved(boxes, features), strict=True):
            subject = Entity(role="subject", box=remap(better.box, whole(each.size), part))
            moved.append(replace(match, entities=[subject]))
    return merged_subjects(moved, side)


def _is_cut(prediction: WindowPrediction, size: tuple[int, int], side: int) -> bool:
    """Whether its box reaches an edge of the window that is not the scene's. Another window then holds all of it."""
    edges = zip(prediction.extent, prediction.window, whole(size), strict=True)
    return any(abs(edge - limit) < EDGE * side and limit != end for edge, limit, end in edges)


def _verified(
    predictions: Sequence[WindowPrediction], view: Turned, query: str, verifier: Verifier
) -> list[WindowPrediction]:
    """With their subjects alone, and the verifier's confidence in place of the model's."""
    parts = [
        window(p.entities[0]["box"], view.size, DEFAULTS.zero_padding) if p.entities else None for p in predictions
    ]
    crops = [crop(pixels := view.crop(part), (0, 0, *pixels.size)) for part in parts if part]
    verdicts = iter(verifier(crops, [query] * len(crops)) if crops else ())
    return [
        replace(p, entities=p.entities[:1], confidence=next(verdicts).confidence if part else 0.0)
        for p, part in zip(predictions, parts, strict=True)
    ]
