"""All the matches of `ground --all`, against detection labels."""

from collections.abc import Sequence
from pathlib import Path

from georeason.data.answers import boxes_of
from georeason.data.labels import LabelledImage, plain_category
from georeason.evaluation.bootstrap import Rates
from georeason.evaluation.metrics import Tally, hits, pool
from georeason.grounding.results import Result
from georeason.support.errors import InputError


def detection_rates(results: Sequence[Result], images: Sequence[LabelledImage], origin: Path) -> dict[str, Rates]:
    """Precision, recall and F1 at IoU 0.5, pooled over objects. Each labelled box can be found once."""
    by_path = {image.path.resolve(): image for image in images}
    classes = {label.category for image in images for label in image.labels}
    tallies = list[Tally]()
    for result in results:
        if not (image := by_path.get(result.image.resolve())):
            raise InputError(f"{origin} has no labels for {result.image}. Give the labels of these very files.")
        category = _class_named(result.query, classes, origin)
        true = [label.box for label in image.labels if label.category == category]
        said = [box for match in result.matches for box in boxes_of(match.entities, "subject")[:1]]
        found = hits(said, true)
        tallies.append(
            {"precision": (found, len(said)), "recall": (found, len(true)), "f1": (2 * found, len(said) + len(true))}
        )
    return pool([str(result.image) for result in results], tallies)


def _class_named(query: str, classes: set[str], origin: Path) -> str:
    """The only class, or the longest that the query names: "the fishing boat" is not "the boat"."""
    named = [name for name in classes if len(classes) == 1 or f" {plain_category(name)}" in f" {plain_category(query)}"]
    if not named:
        raise InputError(f"The query {query!r} names no class of {origin}. Use one of: {', '.join(sorted(classes))}.")
    return max(sorted(named), key=len)
