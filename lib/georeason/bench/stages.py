"""Table 2's own stages with the paper profile's settings, on a random model and a few images of many sizes."""

import gc
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from georeason.bench.workload import QUERY, Check, Workload, varied_reward
from georeason.data.examples import Example, write_records
from georeason.kernels import proofs
from georeason.pipeline.data import prepare_data
from georeason.pipeline.ear import run_baseline, run_ear, run_sft
from georeason.rewards import ear_reward_functions
from georeason.settings import load_settings
from georeason.support import progress

IMAGES = {"train": 12, "val": 2, "test": 16}  # for each of a step's prompts
GRPO_STEPS, WARM_UP = 12, 2
ROLES = ("subject", "object")


def paper_stages(load: Workload) -> Iterator[Check]:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_model(load, folder / "model")
        write_examples(load, folder / "examples.jsonl")
        given = {"backbone": str(folder / "model"), "data": str(folder / "examples.jsonl"), "out": folder / "out"}
        short = {"grpo_steps": GRPO_STEPS, "sft_epochs": 1, "sft_validations": 1, "grpo_validations": 1}
        settings = load_settings("paper", max_new_tokens=max(load.new_tokens, 96), **given, **short)
        data = prepare_data(settings)

        started = time.perf_counter()
        run_baseline(settings, data)
        yield Check(f"baseline on {len(data.test)} images: seconds", -started + (started := time.perf_counter()))
        sft = run_sft(settings, data)
        yield Check(f"SFT of {_updates(sft.log)} steps: seconds", -started + (started := time.perf_counter()))
        ear = run_ear(settings, data, sft, [*ear_reward_functions(), varied_reward, clock])
        yield Check(f"GRPO of {_updates(ear.log)} steps: seconds", time.perf_counter() - started)

        steps = [entry for entry in ear.log if "clock" in entry]
        seconds = np.diff([entry["clock"] for entry in steps])[WARM_UP:]
        yield Check("GRPO: median seconds for a step", float(np.median(seconds)))
        yield Check(
            "GRPO: slowest step after warm-up, in medians",
            slowest := seconds.max() / np.median(seconds),
            bool(slowest < 2),
        )
        yield Check("GRPO: mean tokens in an answer", fmean(entry["completion_length"] for entry in steps))
        yield Check("peak GiB", progress.peak_gib())
        compilations = sum(path == "compiled layers" and case[1] for path, case in proofs.errors)  # type: ignore[index]
        yield Check("compilations of the decode step", compilations, compilations <= 2)
        yield Check("fast paths that were turned off", len(proofs.turned_off), not proofs.turned_off)


def clock(completions: list[Any], log_metric: Callable[[str, float], None], **_: Any) -> list[float]:
    """A reward of nothing, which logs when it was asked."""
    log_metric("clock", time.perf_counter())
    return [0.0] * len(completions)


def _updates(log: list[dict[str, float]]) -> int:
    return sum("loss" in entry for entry in log)


def write_model(load: Workload, folder: Path) -> None:
    """So many of its words end an answer that, greedy or sampled, one runs to about a third of the limit."""
    backbone = load.backbone()
    words = range(1000, backbone.head.out_features, max(2, load.new_tokens // 3))
    backbone.model.generation_config.eos_token_id = [*backbone.stop_tokens, *words]
    backbone.save(folder)
    del backbone
    gc.collect()


def write_examples(load: Workload, path: Path) -> None:
    rng, examples = np.random.default_rng(0), []
    for split, count in IMAGES.items():
        for number in range(count * load.prompts):
            size = tuple(rng.uniform(0.7 * load.side, 1.3 * load.side, size=2).astype(int).tolist())
            image = path.with_name(f"{split}{number}.jpg")
            Image.fromarray(rng.integers(0, 256, (32, 32, 3), dtype=np.uint8)).resize(size).save(image)
            corners = rng.integers(0, load.side // 3, size=(2, 2)).tolist()
            entities = [
                {"role": role, "box": (x, y, x + 30, y + 30)} for role, (x, y) in zip(ROLES, corners, strict=True)
            ]
            think = "".join(f" w{word}" for word in rng.integers(50, size=rng.integers(1, load.new_tokens // 2)))
            fields: dict[str, Any] = {"split": split, "official_split": True, "entities": entities, "think": think}
            examples.append(Example(id=image.stem, image=image, query=QUERY + " far" * (number % 5), **fields))
    write_records(path, examples)
