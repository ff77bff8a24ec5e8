"""The confidence below which a match is "not here". Tiles and scenes of many windows each have their own."""

from collections.abc import Sequence

import numpy as np

from georeason.grounding.options import Options
from georeason.grounding.results import Result
from georeason.runs.folders import CALIBRATION, Run
from georeason.support.errors import InputError
from georeason.support.files import read_versioned, write_json

FORMAT = 1
PASSES = 0.5  # a verifier's confidence: the query is likelier than all its rivals together


def thresholds(run: Run | None, options: Options) -> dict[str, float]:
    if options.verifier:
        return dict.fromkeys(("tile", "scene"), PASSES)
    return _stored(run).get(options.scale, {}) if run else {}


def best_threshold(present: Sequence[float], absent: Sequence[float]) -> tuple[float, float, float]:
    """The threshold with the best mean of the two accuracies, midway between two confidences; and those accuracies.

    A confidence of 0 stands for an answer that is "not here" already.
    """
    values = np.unique([0, *present, *absent, 1])
    cuts = (values[:-1] + values[1:]) / 2
    kept, refused = (np.searchsorted(np.sort(side), cuts) / len(side) for side in (present, absent))
    best = int(np.argmax(refused - kept))
    return float(cuts[best]) if best else 0.0, float(1 - kept[best]), float(refused[best])


def calibrate(run: Run, options: Options, results: Sequence[Result], present: Sequence[bool]) -> list[str]:
    """Store thresholds from results that were made with none. Returns a line about each."""
    stored, lines = _stored(run), []
    for kind in ("tile", "scene"):
        cases = [(r.confidence, there) for r, there in zip(results, present, strict=True) if r.kind == kind]
        sides = [[confidence for confidence, there in cases if there == wanted] for wanted in (True, False)]
        if all(sides):
            threshold, kept, refused = best_threshold(*sides)
            stored.setdefault(options.scale, {})[kind] = threshold
            lines.append(
                f"For a {kind}, the threshold is {threshold:.3f}. It keeps {kept:.1%} of {len(sides[0])} present "
                f"targets, and refuses {refused:.1%} of {len(sides[1])} absent ones."
            )
    if not lines:
        raise InputError("Calibration needs examples with and without a target, on images of like size. Add some.")
    write_json(run.folder / CALIBRATION, {"format": FORMAT, "thresholds": stored})
    return lines


def _stored(run: Run) -> dict[str, dict[str, float]]:
    return read_versioned(run.folder / CALIBRATION, FORMAT)["thresholds"] if (run.folder / CALIBRATION).exists() else {}
