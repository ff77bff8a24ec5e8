"""A run as a merged transformers checkpoint, with a model card. The folder is also a run, so `ground` takes it."""

import shutil
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any

import torch
from huggingface_hub import ModelCardData

from georeason.data.examples import Example
from georeason.data.overwrites import refuse_overwrite
from georeason.engine.policy import Policy
from georeason.evaluation.tables import markdown_table, markdown_text
from georeason.geosolver.look.verifier import LOOK
from georeason.geosolver.prm import HEAD
from georeason.geosolver.solver import Solver
from georeason.pipeline.evaluation import IMAGE_SIDES, Evaluation, image_sides
from georeason.pipeline.models import ASKING, load_policy
from georeason.pipeline.named_models import find_model
from georeason.pipeline.scoring import measure_any
from georeason.pipeline.sources import source_name
from georeason.pipeline.stored import tested_on
from georeason.runs.folders import CALIBRATION, FINISHED, RECORD, Run
from georeason.settings.geosolver import RULES_FILE
from georeason.support.errors import InputError
from georeason.support.files import explaining_a_full_disk, held, write_json, write_text
from georeason.train.adapters import merge_adapter

COPIED = (HEAD, LOOK, CALIBRATION, RULES_FILE)  # from a run that has them
# Of an earlier export. Left in place, they would be loaded with this one, or instead of it.
REPLACED = (FINISHED, *COPIED, IMAGE_SIDES, "model*.safetensors*", "*processor_config.json")
ROUNDS = ("start", "round")  # how the folders of RemoteZero's runs begin


def export_model(run: Run, out: Path, dtype: str = "float32", force: bool = True) -> Path:
    """Merged in fp32. Rounding to bfloat16 halves the size, and may lose the smallest updates."""
    if "settings" not in run.record:
        raise InputError(f"{run.folder} is an export already. Copy the folder, or give the run that it was made from.")
    refuse_overwrite([out], find_model(run).folders)
    if (out / RECORD).exists() and "exported_from" not in Run(out).record["inputs"]:
        raise InputError(f"{out} is another run, which an export would spoil. Choose another --out.")
    if any(out.glob("*")) and not force:
        raise InputError(f"{out} is not empty. Choose another --out, or add --force to write into it.")
    policy = load_policy(run.folder)
    model = policy.backbone.model
    if quantizer := getattr(model, "hf_quantizer", None):
        quantizer.remove_quantization_config(model)
    merge_adapter(model.to("cpu", torch.float32))
    model.to(getattr(torch, dtype))
    for name, weight in model.named_parameters():
        if not weight.isfinite().all():
            raise InputError(f"{run.folder} has NaN or infinite values in {name}. Train it with a lower learning rate.")
    inputs = {name: value for name, value in run.record["inputs"].items() if name in (*ASKING, "rendering", "data")}
    record = {"format": run.record["format"], "versions": run.record["versions"]}
    with held(out, "--out"), explaining_a_full_disk(out), TemporaryDirectory(dir=out.parent, prefix=".") as scratch:
        policy.backbone.save(folder := Path(scratch))
        write_json(folder / RECORD, record | {"inputs": inputs | {"checkpoint": ".", "exported_from": run.key}})
        write_text(folder / "README.md", model_card(run, policy))
        for extra in (path for name in COPIED if (path := run.folder / name).exists()):
            shutil.copy(extra, folder)
        if sides := image_sides(run):
            write_json(folder / IMAGE_SIDES, sides)
        out.mkdir(exist_ok=True)
        for stale in [path for pattern in REPLACED for path in out.glob(pattern)]:
            stale.unlink()
        for path in folder.iterdir():
            path.replace(out / path.name)
        (out / FINISHED).touch()
    return out


def model_card(run: Run, policy: Policy) -> str:
    """It names no path of this machine."""
    settings: dict[str, Any] = run.record["settings"]
    base, stage = settings["checkpoint"], run.folder.name.partition("-")[0]
    on_hub = base.count("/") == 1 and not PurePath(base).is_absolute()
    about = ModelCardData(
        base_model=base if on_hub else None,
        library_name="transformers",
        pipeline_tag="image-text-to-text",
        tags=["georeason", "remote-sensing"],
    )
    data_stage = "problems" if isinstance(policy, Solver) else "queries" if stage.startswith(ROUNDS) else "data"
    data = source_name(settings, run.profile_folder / data_stage)
    asked = Example(id="", image=Path(), split="test", task="grounding", query="QUERY", entities=[])
    prompt = "".join(f"    {line}\n" for line in policy.prompt(policy.wording(asked)).splitlines())
    frame = f"{policy.backbone.frame}{' of the resized image' * (policy.backbone.frame.extent is None)}"
    origin = markdown_text(base if on_hub else PurePath(base).name)
    profile = settings["profile"] and f"in the {markdown_text(settings['profile'])} profile, "
    versions = ", ".join(f"{name} {number}" for name, number in run.record["versions"].items())
    return f"""---
{about.to_yaml()}
---

# {markdown_text(settings["backbone"])}, stage {markdown_text(stage)}

A vision-language model for aerial images, trained with georeason from {origin}. \
It is a whole model, with no adapter to load. The base model's licence and the data's terms apply.

```bash
georeason ground IMAGE QUERY --model THIS_FOLDER
georeason evaluate EXAMPLES --model THIS_FOLDER
```

It also loads with transformers' `AutoModelForImageTextToText` and `AutoProcessor`.

## Prompt

A query is asked like this, with the chat template:

{prompt}
An image has at most {policy.backbone.image_tokens} tokens, and an answer {policy.max_new_tokens}. Decoding is greedy.

## Box frame

A box is `[(x1,y1),(x2,y2)]`, from the top left, with coordinates {frame}.

## Data

{markdown_text(data)}, {profile}with seed {settings["seed"]}. \
Its fingerprint is `{run.record["inputs"]["data"][:16]}`.

## Metrics

{_metrics(run)}

Trained with {markdown_text(versions)}.
"""


def _metrics(run: Run) -> str:
    if not (tested := tested_on(run)):
        return "None: the run has no test predictions, or their examples are no longer in place."
    (path, examples), predictions = tested, run.predictions()
    scores = measure_any(path, examples, predictions, bool(run.record["inputs"].get("stepwise")))
    table = Evaluation(examples, predictions, scores).table
    return f"On that data's test split, in percent, with 95% intervals over images.\n\n{markdown_table(table)}"
