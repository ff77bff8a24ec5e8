"""When a trainer validates and saves, which checkpoints it keeps, and what it prints."""

import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState

from georeason.support import distributed
from georeason.support.progress import Progress

COMPLETE = "complete"  # Trainer writes checkpoints in place; this file marks a whole one
SAVE_EVERY_SECONDS = 120
QUICK_SAVE_SECONDS = 6  # a slower one, as of all weights, lengthens that interval in proportion


def last_checkpoint(folder: Path) -> Path | None:
    return max((marker.parent for marker in folder.glob(f"*/{COMPLETE}")), key=_step_of, default=None)


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def best_step(state: TrainerState) -> int:
    """The best validated step, the later one on a tie; without validation, the last step."""
    scores = [(entry["eval_mean"], entry["step"]) for entry in state.log_history if "eval_mean" in entry]
    return max(scores)[1] if scores else state.global_step


class Checkpoints(TrainerCallback):
    """Validates at even intervals, saves then and about every two minutes, and keeps the best and the last."""

    def __init__(self, validations: int) -> None:
        self.validations, self.saved, self.stepped, self.longer = validations, time.monotonic(), 0.0, 1.0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        before, now = (
            step * self.validations // state.max_steps for step in (state.global_step - 1, state.global_step)
        )
        control.should_evaluate = now > before
        self.stepped = time.monotonic()
        overdue = any(distributed.gathered([self.stepped - self.saved > SAVE_EVERY_SECONDS * self.longer]))
        control.should_save = control.should_evaluate or overdue or state.global_step == state.max_steps

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        distributed.on_main_process(partial(self._keep, Path(args.output_dir), state))
        self.saved = time.monotonic()
        if self.stepped and not any("eval_mean" in entry for entry in state.log_history[-1:]):
            self.longer = max(1.0, (self.saved - self.stepped) / QUICK_SAVE_SECONDS)

    @staticmethod
    def _keep(folder: Path, state: TrainerState) -> None:
        (folder / f"checkpoint-{state.global_step}" / COMPLETE).touch()
        for checkpoint in folder.glob("checkpoint-*"):
            if _step_of(checkpoint) not in (state.global_step, best_step(state)):
                (checkpoint / COMPLETE).unlink(missing_ok=True)
                shutil.rmtree(checkpoint)


class Report(TrainerCallback):
    def __init__(self, label: str) -> None:
        self.label = label

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.progress = Progress(self.label, state.max_steps, state.global_step)
        if state.global_step:
            print(f"{self.label}: resuming at step {state.global_step} of {state.max_steps}", flush=True)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "eval_mean" in logs:
            print(f"{self.label}: step {state.global_step}, validation mean {logs['eval_mean']:.1f}", flush=True)
        elif "loss" in logs:
            name = "reward" if "reward" in logs else "loss"
            recent = [entry[name] for entry in state.log_history[-20:] if name in entry]
            self.progress.total = state.max_steps
            self.progress.show(state.global_step, f"{name} {sum(recent) / len(recent):.3f}")
