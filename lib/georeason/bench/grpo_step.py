"""The `grpo_step` case: whole GRPO steps at the EAR paper's shape, ours beside TRL's.

Each trainer has a process of its own, so that peak memory is its own, and they take steps in turn.
"""

import math
import multiprocessing
import re
import resource
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from transformers import PrinterCallback, TrainerCallback

from georeason import progress
from georeason.backbones import wrap
from georeason.backbones.tiny import random_model
from georeason.bench.peer import trl_dataset, trl_trainer
from georeason.data.examples import Example
from georeason.files import write_text
from georeason.policy import INSTRUCTION, Policy
from georeason.rewards import ear_reward_functions
from georeason.train.grpo import Groups
from georeason.train.loop import Schedule
from georeason.train.lora import new_adapter
from georeason.train.rl import RLTrainer

PROMPTS, GENERATIONS, NEW_TOKENS, SIDE, IMAGE_TOKENS = 4, 8, 224, 800, 841
QUERY = "the ship nearest to the bridge in the upper left"
_TEXT = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
_VISION = ("depth", "hidden_size", "intermediate_size", "num_heads", "fullatt_block_indexes")
SHAPES: dict[str, tuple[tuple[Any, ...], tuple[Any, ...]]] = {
    "cuda": ((36, 2048, 11008, 16, 2, 151936), (32, 1280, 3420, 16, [7, 15, 23, 31])),  # Qwen2.5-VL-3B
    "cpu": ((9, 256, 1376, 8, 1, 4748), (6, 160, 428, 2, [5])),  # the same ratio of vision to language FLOPs
}
PEER_MICRO_BATCH = {"cuda": 8, "cpu": 1}  # on a CPU, the fastest and smallest of 1, 2 and 8


def benchmark(folder: Path, steps: int) -> pd.DataFrame:
    """Median seconds per step after one step to warm up, and peak memory. Written to results.csv."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    seconds: dict[str, list[float]] = {"peer": [], "ours": []}
    peak = {}
    with TemporaryDirectory() as scratch:
        examples = _examples(Path(scratch), PROMPTS * (steps + 1))
        for side in seconds:
            pipes[side], theirs = context.Pipe()
            context.Process(target=_work, args=(side, examples, Path(scratch, side), theirs), daemon=True).start()
            theirs.close()
            pipes[side].recv()  # loaded, and idle until its turn
        for step in range(steps + 1):
            for side, pipe in pipes.items():
                pipe.send(None)
                elapsed, peak[side] = pipe.recv()
                seconds[side].append(elapsed)
                print(
                    f"{side}, {f'step {step}' if step else 'warm-up'}: {elapsed:.1f} s, {peak[side]:.2f} GiB",
                    flush=True,
                )
        for process in multiprocessing.active_children():
            process.kill()
    peer, ours = (median(times[1:]) for times in seconds.values())
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    row = {"case": "grpo_step", "device": device, "peer": "trl.GRPOTrainer", "peer_s": peer, "ours_s": ours}
    table = pd.DataFrame([row | {"ratio": peer / ours, "peer_gib": peak["peer"], "ours_gib": peak["ours"]}])
    write_text(folder / "results.csv", table.to_csv(index=False, float_format="%.2f"))
    return table


def _examples(folder: Path, count: int) -> list[Example]:
    """A new image for every prompt, so the vision cache never helps."""
    rng, examples = np.random.default_rng(0), []
    for number in range(count):
        Image.fromarray(rng.integers(0, 256, (SIDE, SIDE, 3), dtype=np.uint8)).save(path := folder / f"{number}.jpg")
        examples.append(Example(id=str(number), image=path, split="train", query=QUERY, entities=[]))
    return examples


def _varied_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Random weights earn no EAR reward, and a step with no advantages would not be a real one."""
    return [sum(tokens) % 7 / 7 for tokens in completion_ids]


def _work(side: str, examples: list[Example], folder: Path, pipe: Connection) -> None:
    progress.QUIET_SECONDS = math.inf  # its clock would count the other side's turns
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text, vision = (
        dict(zip(names, shape, strict=True)) for names, shape in zip((_TEXT, _VISION), SHAPES[device], strict=True)
    )
    words = list(dict.fromkeys(re.findall(r" ?[A-Za-z]{2,}", INSTRUCTION + QUERY)))
    fillers = [f" w{number}" for number in range(text["vocab_size"] - len(words) - 264)]  # less bytes and controls
    with torch.device(device):
        model, processor = random_model("qwen2_5_vl", words + fillers, text, vision)
    backbone = wrap(model.to(torch.bfloat16 if device == "cuda" else torch.float32), processor, IMAGE_TOKENS)
    policy, adapter = Policy(backbone, NEW_TOKENS), new_adapter(backbone, rank=8, alpha=32)
    schedule = Schedule(len(examples) // PROMPTS + 1, PROMPTS, 1e-5)
    method: dict[str, Any] = {"rewards": [*ear_reward_functions(), _varied_reward], "temperature": 0.9, "beta": 0.0025}
    # Neither side may stop early: every completion has NEW_TOKENS tokens.
    if side == "ours":
        backbone.stop_tokens = []
        trainer = RLTrainer(policy, adapter, examples, schedule, folder, explore=Groups(GENERATIONS), **method)
    else:
        suppress = [*backbone.masked_tokens.tolist(), *backbone.stop_tokens]
        dataset = trl_dataset(policy, examples, [[]] * len(examples))
        method |= {"generations": GENERATIONS, "micro_batch": PEER_MICRO_BATCH[device]}
        trainer = trl_trainer(policy, adapter, dataset, schedule, folder, suppress=suppress, **method)
        trainer.remove_callback(PrinterCallback)
    trainer.add_callback(_Turns(pipe))
    trainer.train()


class _Turns(TrainerCallback):
    """Times all that happens from one optimizer step to the next, and then waits for the next turn."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe, self.started = pipe, 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save = False
        self._hand_over()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._hand_over()

    def _hand_over(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        self.pipe.send((time.perf_counter() - self.started, peak / 2**30))
        self.pipe.recv()
        self.started = time.perf_counter()
