"""Finished runs whose predictions are written here, so that every figure can be worked out."""

from support import noise_examples

from georeason.data.examples import Prediction, fingerprint, write_records
from georeason.runs.claims import Identity
from georeason.runs.folders import run_folder
from georeason.runs.splits import Data
from georeason.runs.stages import stage
from georeason.settings import load_settings


def four_examples(out):
    """As the data of the paper profile."""
    (folder := out / "paper" / "data").mkdir(parents=True)
    write_records(folder / "examples.jsonl", test := noise_examples(folder, 4, "test"))
    return Data(out, [], [], test, fingerprint(test))


def finish(data, name, right, /, seed=0, ablation="", backbone="", variant="", code=(), **inputs):
    """It answers the first examples rightly, and the others with nothing."""
    settings = load_settings("paper", out=data.path, seed=seed, ablation=ablation, backbone=backbone, variant=variant)
    identity = Identity({"data": data.fingerprint, "seed": seed} | inputs, dict(code))
    with stage(run_folder(settings, name), identity, settings) as run:
        for file in ("predictions", "lenient", "shuffled_images", "median_box"):
            count = right + (file == "lenient")
            said = [Prediction(id=e.id, entities=e.entities if n < count else []) for n, e in enumerate(data.test)]
            write_records(run.folder / f"{file}.jsonl", said)
    return run
