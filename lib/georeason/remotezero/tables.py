"""RemoteZero's tables: accuracy by round, paired differences, the verifier's drift, what rewards prefer, and masks."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import product

import numpy as np
import pandas as pd

from georeason.data.examples import Example
from georeason.evaluation.bootstrap import Estimate, Scores, estimates
from georeason.evaluation.metrics import difference, grounding_tally, mask_tally, measure, pool
from georeason.evaluation.tables import estimate_table, read_reported
from georeason.remotezero.perturbations import PERTURBATIONS
from georeason.remotezero.rounds import round_names
from georeason.runs.comparing import alike
from georeason.runs.folders import Run
from georeason.settings import Settings
from georeason.settings.loading import ablation_values
from georeason.settings.remotezero import CropRewardConfig
from georeason.support.errors import InputError
from georeason.support.files import read_json

TASK, TRUE_BOXES = "grounding", "true_boxes"
VERDICTS = "contests.json"  # the rewards of each true box and of its perturbations
# What a variant may change, and still stand beside the standard run under its name.
VARIED = ("zero_evolve", "zero_growing", "zero_labels", "zero_update", *CropRewardConfig.model_fields)
# The inputs that only a run with one of these settings has.
FOLLOWING = {
    "zero_growing": ("zero_rounds",),
    "zero_labels": ("verifier_model",),
    "verifier": ("verifier_model",),
    "tight_reward": ("segmenter", "segmenter_side", "segmenter_model"),
}


def by_round(runs: Sequence[Run], test: Sequence[Example]) -> pd.DataFrame:
    scores = (measure(test, run.predictions(), grounding_tally) for run in runs)
    return _long_form(dict(zip(round_names(runs), scores, strict=True)))


def gains(settings: Settings, runs: Sequence[Run], test: Sequence[Example]) -> pd.DataFrame:
    """The last round against the start; and an ablation's against the standard run's, if that has finished."""
    last, ours = round_names(runs)[-1], runs[-1].predictions()
    others = {"start": runs[0]}
    if settings.ablation and (standard := _siblings(runs).get("standard")):
        others["standard"] = standard
    scores = {name: difference(test, ours, run.predictions(), grounding_tally) for name, run in others.items()}
    return _long_form({f"{last}_minus_{name}": gain for name, gain in scores.items()})


def ablations(runs: Sequence[Run], test: Sequence[Example]) -> pd.DataFrame:
    """The last round of every finished ablation and variant, and its paired difference from the standard run."""
    answers = {name: run.predictions() for name, run in _siblings(runs).items()}
    scores = {name: measure(test, said, grounding_tally) for name, said in answers.items()}
    for name in sorted(answers.keys() - {"standard"}) if "standard" in answers else ():
        scores[f"{name}_minus_standard"] = difference(test, answers[name], answers["standard"], grounding_tally)
    return _long_form(scores)


def _siblings(runs: Sequence[Run]) -> dict[str, Run]:
    """Last rounds that differ from this one only in what their names stand for."""
    found, last = {}, round_names(runs)[-1]
    for run in map(Run, sorted(runs[-1].folder.parent.glob(f"{last}*/"))):
        if run.finished and run.folder.name.split("-")[0] == last:
            free = {*_changed_by_name(run), *_changed_by_name(runs[-1])}
            if alike(run, runs[-1], "previous", *free, *(key for name in free for key in FOLLOWING.get(name, ()))):
                settings = run.record["settings"]
                found["-".join(filter(None, (settings["ablation"], settings["variant"]))) or "standard"] = run
    return found


def _changed_by_name(run: Run) -> Iterable[str]:
    settings = run.record["settings"]
    with suppress(InputError):  # it has no ablation, or the file is gone
        return *ablation_values(settings["ablation"]), *VARIED * bool(settings["variant"])
    return VARIED * bool(settings["variant"])


def drift(runs: Sequence[Run]) -> pd.DataFrame:
    """Each round's verifier on the same random crops, in percent. It needs no labels."""
    files = {name: run.folder / "drift.json" for name, run in zip(round_names(runs), runs, strict=True)}
    probes = {name: read_json(file) for name, file in files.items() if file.exists()}
    scores = {}
    for name, probe in probes.items():
        confidences = np.array(probe["confidences"])
        shares = {
            "confidence_on_random_crops": confidences.mean(),
            "change_from_round1": np.abs(confidences - probes["round1"]["confidences"]).mean(),
            "verdict_mass": probe["verdict_mass"],
        }
        scores[name] = {metric: Estimate.plain(100 * share, len(confidences)) for metric, share in shares.items()}
    return _long_form(scores)


def round_tables(
    settings: Settings, runs: Sequence[Run], test: Sequence[Example]
) -> dict[str, tuple[pd.DataFrame, str]]:
    """Each with its title, by name."""
    reported = read_reported(__file__, "reported_remotezero.csv")
    return {
        "remotezero": (by_round(runs, test), "RemoteZero by round, in percent, with 95% intervals"),
        "remotezero_gains": (gains(settings, runs, test), "Paired differences, in points"),
        "remotezero_ablations": (ablations(runs, test), "The last round of each finished ablation, in percent"),
        "remotezero_reported": (reported, "Reported by the RemoteZero paper for Qwen3-VL-8B, and not measured here"),
        "remotezero_drift": (drift(runs), "Each round's verifier on the same random crops, in percent"),
    }


def tightness(judged: Run) -> pd.DataFrame:
    """`win_rate`: the true box earns strictly more than the perturbed one. `reward`: the box's mean reward."""
    found, scores = read_json(judged.folder / VERDICTS), Scores()
    for variant, name in product(("paper", "tight"), ("true", *PERTURBATIONS)):
        rows = [row for row in found if variant in row.get(name, ())]
        tallies = [
            ({} if name == "true" else {"win_rate": (row["true"][variant] > row[name][variant], 1)})
            | {"reward": (row[name][variant], 1)}
            for row in rows
        ]
        scores[variant, name] = estimates(pool([row["image"] for row in rows], tallies))
    return estimate_table(scores)


def verifying_and_generating(judged: Run, start: Run, test: Sequence[Example]) -> pd.DataFrame:
    """The paper's comparison, and the two rates that it leaves out: a verifier may say yes to everything."""
    found = read_json(judged.folder / VERDICTS)
    metrics = {"true": "yes_to_true", "empty": "no_to_empty", "other_class": "no_to_other_class"}
    said_yes = [{name: row[name]["confidence"] > 0.5 for name in metrics if name in row} for row in found]
    tallies = [{metrics[name]: (yes == (name == "true"), 1) for name, yes in row.items()} for row in said_yes]
    verifying = estimates(pool([row["image"] for row in found], tallies))
    generating = measure(test, start.predictions(), grounding_tally)
    return _long_form({"generating": generating, "verifying": verifying})


def segmentation(masks: Run, runs: Sequence[Run], test: Sequence[Example]) -> pd.DataFrame:
    names = TRUE_BOXES, round_names(runs)[0], round_names(runs)[-1]
    scores = {(name, "segmentation"): measure(test, masks.predictions(name), mask_tally) for name in names}
    return estimate_table(scores)


def _long_form(scores: dict[str, dict[str, Estimate]]) -> pd.DataFrame:
    return estimate_table({(name, TASK): metrics for name, metrics in scores.items()})
