"""What a case works on: a random model, and images that it has not seen."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from transformers import PrinterCallback, Trainer, TrainerCallback

from georeason.backbones import Backbone, load_backbone, wrap
from georeason.backbones.tiny import random_model
from georeason.bench.shapes import SHAPES
from georeason.data.answers import INSTRUCTION
from georeason.data.images import open_image
from georeason.geosolver.tasks.problems import Problem
from georeason.geosolver.tasks.traces import FORMATS
from georeason.remotezero.verifiers import QUESTION
from georeason.settings.configs import Trains
from georeason.support.batching import batches
from georeason.support.devices import default_device
from georeason.train.loop import Schedule

TEMPERATURE, BETA, RATE = 0.9, 0.0025, 1e-5
QUERY = "the ship nearest to the bridge in the upper left"
REAL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEVICE = default_device()
# On a GPU, the most that fits without checkpointing. On a CPU, the fastest and smallest of 1, 2 and 8.
PEER_MICRO_BATCH = {"cuda": 4, "cpu": 1}[DEVICE]


class Check(NamedTuple):
    name: str
    value: float
    met: bool | None = None  # whether it meets its target, if it has one


@dataclass(frozen=True)
class Workload:
    """By default, the EAR paper's shape."""

    model: str = "qwen2.5-vl-3b" if DEVICE == "cuda" else "narrow-qwen2.5-vl"
    side: int = 800
    new_tokens: int = 224
    prompts: int = 4  # in a step
    chains: int = 6  # of a tree, with five leaves each
    budget: int = 32  # of best-of-N
    uneven: bool = False  # a completion stops at random, after a third of `new_tokens` on average
    warm: bool = False  # every step has the same images
    memory_gb: float | None = None  # of a GPU, if less than all of it may be used
    images: int = 1  # in a prompt
    trains: Trains = "language"
    load_in_4bit: bool = False
    photos: tuple[Path, ...] = ()  # real images, in place of noise

    def backbone(self) -> Backbone:
        if self.model not in SHAPES:
            return load_backbone(self.model, math.ceil(self.side / 28) ** 2)
        family, text, vision = SHAPES[self.model]
        words = list(
            dict.fromkeys(re.findall(r" ?[A-Za-z]{2,}", INSTRUCTION + QUERY + QUESTION + FORMATS["grounding"]))
        )
        fillers = [f" w{number}" for number in range(text["vocab_size"] - len(words) - 280)]  # less bytes and controls
        if self.memory_gb:
            torch.cuda.set_per_process_memory_fraction(self.memory_gb * 1e9 / torch.cuda.mem_get_info()[1])
        torch.set_default_dtype(torch.bfloat16 if DEVICE == "cuda" else torch.float32)  # never twice the size
        try:
            with torch.device(DEVICE):
                model, processor = random_model(family, words + fillers, text, vision)
        finally:
            torch.set_default_dtype(torch.float32)
        backbone = wrap(model, processor, math.ceil(self.side / 28) ** 2)
        if self.load_in_4bit:
            quantize(backbone)
        return backbone

    def set_lengths(self, backbone: Backbone) -> list[int]:
        """Make completions as long as they should be. Returns the tokens that a peer must suppress for that."""
        if self.uneven:
            bias = backbone.head.weight.new_zeros(backbone.head.out_features)
            bias[backbone.stop_tokens[0]] = TEMPERATURE * math.log(3 * len(bias) / self.new_tokens)
            backbone.head.bias = torch.nn.Parameter(bias, requires_grad=False)
            return backbone.masked_tokens.tolist()
        suppress, backbone.stop_tokens = [*backbone.masked_tokens.tolist(), *backbone.stop_tokens], []
        return suppress


@dataclass(frozen=True)
class Job:
    """One side of a case. It calls `hand_over` when it has loaded, and after each step."""

    load: Workload
    folder: Path
    steps: int
    hand_over: Callable[[], None]

    def problems(self) -> list[Problem]:
        """One question for each image, so questions share nothing. Its reasoning has `new_tokens` tokens."""
        rng, load, problems = np.random.default_rng(0), self.load, []
        self.folder.mkdir(exist_ok=True)
        for number in range(load.prompts * (1 if load.warm else self.steps)):
            *earlier, path = paths = [self.folder / f"{'earlier' * n}{number}.jpg" for n in range(load.images)][::-1]
            for each in paths:
                noise = Image.fromarray(rng.integers(0, 256, (load.side, load.side, 3), dtype=np.uint8))
                (open_image(load.photos[number % len(load.photos)]) if load.photos else noise).save(each)
            fields: dict[str, Any] = {"split": "train", "entities": [{"role": "subject", "box": (0, 0, 99, 99)}]}
            think = "".join(f" w{word}" for word in rng.integers(50, size=load.new_tokens))
            problems.append(
                Problem(id=str(number), image=path, earlier_images=tuple(earlier), query=QUERY, think=think, **fields)
            )
        return problems

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.steps + 1, self.load.prompts, RATE)

    def repeat(self, step: Callable[[Sequence[Problem]], object]) -> None:
        for problems in batches(self.problems(), self.load.prompts):
            self.hand_over()
            step(problems)
        self.hand_over()

    def train(self, trainer: Trainer) -> None:
        """A step is all that happens from one optimizer step to the next."""
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(_Turns(self.hand_over))
        trainer.train()


def quantize(backbone: Backbone) -> list[torch.Tensor]:
    """As `load_in_4bit` does, to a model that has no files. Returns the tensors that are kept beside the weights."""
    import bitsandbytes as bnb

    layers, scales = backbone.model.get_decoder().layers, []
    for name, plain in [pair for pair in layers.named_modules() if isinstance(pair[1], torch.nn.Linear)]:
        options: dict[str, Any] = {"quant_type": "nf4", "compress_statistics": False}
        layer = bnb.nn.Linear4bit(
            plain.in_features, plain.out_features, False, plain.weight.dtype, device="meta", **options
        )
        packed, state = bnb.functional.quantize_4bit(plain.weight.data, **options)
        layer.weight = bnb.nn.Params4bit(packed, False, state, module=layer, bnb_quantized=True, **options)
        layer.bias, layer.support_avx512bf16_for_cpu = plain.bias, False
        layers.set_submodule(name, layer)
        scales.append(state.absmax)
    backbone.model.is_loaded_in_4bit = True
    return scales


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
