"""What every case works on: a random Qwen2.5-VL, and images that it has not seen."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import PrinterCallback, Trainer, TrainerCallback

from georeason.answers import INSTRUCTION
from georeason.backbones import Backbone, wrap
from georeason.backbones.tiny import random_model
from georeason.tasks.problems import Problem
from georeason.tasks.traces import FORMATS
from georeason.verifiers import QUESTION

NEW_TOKENS, SIDE, IMAGE_TOKENS = 224, 800, 841
TEMPERATURE, BETA, RATE = 0.9, 0.0025, 1e-5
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
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PEER_MICRO_BATCH = {"cuda": 8, "cpu": 1}[DEVICE]  # on a CPU, the fastest and smallest of 1, 2 and 8


@dataclass(frozen=True)
class Job:
    """One side of a case. It calls `hand_over` when it has loaded, and after each step."""

    folder: Path
    steps: int
    hand_over: Callable[[], None]

    def problems(self, per_step: int) -> list[Problem]:
        """A new image for every prompt, so the vision cache never helps."""
        rng, problems = np.random.default_rng(0), []
        self.folder.mkdir(exist_ok=True)
        for number in range(per_step * self.steps):
            Image.fromarray(rng.integers(0, 256, (SIDE, SIDE, 3), dtype=np.uint8)).save(self.folder / f"{number}.jpg")
            fields: dict[str, Any] = {"split": "train", "entities": [{"role": "subject", "box": (0, 0, 99, 99)}]}
            problems.append(Problem(id=str(number), image=self.folder / f"{number}.jpg", query=QUERY, **fields))
        return problems

    def repeat(self, step: Callable[[Problem], object]) -> None:
        for problem in self.problems(1):
            self.hand_over()
            step(problem)
        self.hand_over()

    def train(self, trainer: Trainer) -> None:
        """A step is all that happens from one optimizer step to the next."""
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(_Turns(self.hand_over))
        trainer.train()


def new_backbone() -> Backbone:
    text, vision = (
        dict(zip(names, shape, strict=True)) for names, shape in zip((_TEXT, _VISION), SHAPES[DEVICE], strict=True)
    )
    words = list(dict.fromkeys(re.findall(r" ?[A-Za-z]{2,}", INSTRUCTION + QUERY + QUESTION + FORMATS["grounding"])))
    fillers = [f" w{number}" for number in range(text["vocab_size"] - len(words) - 264)]  # less bytes and controls
    with torch.device(DEVICE):
        model, processor = random_model("qwen2_5_vl", words + fillers, text, vision)
    return wrap(model.to(torch.bfloat16 if DEVICE == "cuda" else torch.float32), processor, IMAGE_TOKENS)


def never_stop(backbone: Backbone) -> list[int]:
    """Every completion has NEW_TOKENS tokens. Returns the tokens that a peer must suppress for that."""
    suppress, backbone.stop_tokens = [*backbone.masked_tokens.tolist(), *backbone.stop_tokens], []
    return suppress


def varied_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Random weights earn no task's reward, and a step with no advantages would not be a real one."""
    return [sum(tokens) % 7 / 7 for tokens in completion_ids]


class _Turns(TrainerCallback):
    def __init__(self, hand_over: Callable[[], None]) -> None:
        self.hand_over = hand_over

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save = False
        self.hand_over()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.hand_over()
