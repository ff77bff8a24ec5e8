"""What every trainer adds to `transformers.Trainer`: micro-batches of trees, validation, and safe resuming."""

import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainerState, set_seed

from georeason.progress import Progress
from georeason.train.muon import MuonAdamW

COMPLETE = "complete"  # Trainer writes checkpoints in place; this file marks a whole one
SAVE_EVERY_SECONDS = 120
Validate = Callable[[], dict[str, float]]  # returns at least "mean", the score that picks the checkpoint


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch_size: int
    learning_rate: float
    warmup: float = 0.0  # as a share of the steps
    weight_decay: float = 0.1
    validations: int = 1
    seed: int = 0
    activation_checkpointing: bool = False
    optimizer: Literal["adamw", "muon"] = "adamw"

    def arguments(self, folder: Path) -> dict[str, Any]:
        """Keywords for `TrainingArguments` and its subclasses."""
        return {
            "output_dir": str(folder),
            "max_steps": self.steps,
            "per_device_train_batch_size": self.batch_size,
            "learning_rate": self.learning_rate,
            "lr_scheduler_type": "cosine",
            "warmup_steps": round(self.warmup * self.steps),
            "weight_decay": self.weight_decay,
            "adam_beta2": 0.95,
            "max_grad_norm": 1.0,
            "seed": self.seed,
            "activation_checkpointing": self.activation_checkpointing,
            "bf16": False,  # no autocast: on a GPU the frozen weights are bf16 already, and adapters stay fp32
            "use_cpu": not torch.cuda.is_available(),
            "logging_steps": 1,
            "logging_nan_inf_filter": False,
            "save_strategy": "no",  # `_Checkpoints` decides
            "disable_tqdm": True,
            "remove_unused_columns": False,
            "dataloader_pin_memory": False,
        }


class TreeTrainer(Trainer):
    """A subclass gives `losses`. A batch is one optimizer step, however many micro-batches it needs."""

    label = "Training"

    def __init__(self, *, schedule: Schedule, validate: Validate | None, **kwargs: Any) -> None:
        kwargs["args"]._n_gpu = min(kwargs["args"].n_gpu, 1)  # else Trainer multiplies the batch by the GPUs it sees
        if schedule.optimizer == "muon":
            trained = [weight for weight in kwargs["model"].parameters() if weight.requires_grad]
            head = [weight for weight in trained if len(weight) == 1]  # one output has nothing to orthogonalise
            matrices, rate = [weight for weight in trained if len(weight) > 1], schedule.learning_rate
            kwargs["optimizers"] = MuonAdamW(matrices, head, rate, rate / 10), None
        super().__init__(**kwargs)
        self.validate, self.measured = validate, defaultdict[str, list[float]](list)
        self.remove_callback(PrinterCallback)
        self.add_callback(_Checkpoints(schedule.validations if validate else 0))
        self.add_callback(_Report(self.label))

    def losses(self, batch: Any) -> Iterator[Tensor]:
        """The parts of one step's loss. Each is backpropagated and freed before the next is made."""
        raise NotImplementedError

    def fit(self) -> list[dict[str, float]]:
        """Train, or go on from the last whole checkpoint. Leave the best weights in the model; return the log."""
        set_seed(self.args.seed)
        folder = Path(self.args.output_dir)
        last = max((marker.parent for marker in folder.glob(f"*/{COMPLETE}")), key=_step_of, default=None)
        stored = TrainerState.load_from_json(str(last / "trainer_state.json")) if last else None
        if stored and stored.global_step == stored.max_steps:
            self.state = stored
        else:
            self.train(resume_from_checkpoint=last and str(last))
        self._load_from_checkpoint(str(folder / f"checkpoint-{_best_step(self.state)}"))
        self.model.eval()
        return [entry for entry in self.state.log_history if "train_runtime" not in entry]

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        model.train()
        total = torch.zeros((), device=self.args.device)
        for loss in self.losses(inputs["batch"]):
            self.accelerator.backward(loss)
            total += loss.detach()
        if not total.isfinite():
            raise FloatingPointError(f"The loss is {total} at step {self.state.global_step}. Lower the learning rate.")
        return total

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        assert self.validate is not None
        metrics = {f"eval_{name}": value for name, value in self.validate().items()}
        self.log(dict(metrics))
        self.control.should_evaluate = False
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        logs |= {name: sum(values) / len(values) for name, values in self.measured.items()}
        self.measured.clear()
        super().log(logs, start_time)


class Batch:
    """Carries a step's Python objects past the data loader, which would search a list for tensors."""

    def __init__(self, items: Any) -> None:
        self.items = items


def collate(items: Any) -> dict[str, Batch]:
    return {"batch": Batch(items)}


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def _best_step(state: TrainerState) -> int:
    """The best validated step, the later one on a tie; without validation, the last step."""
    scores = [(entry["eval_mean"], entry["step"]) for entry in state.log_history if "eval_mean" in entry]
    return max(scores)[1] if scores else state.global_step


class _Checkpoints(TrainerCallback):
    """Validates at even intervals, saves then and every two minutes, and keeps the best and the last."""

    def __init__(self, validations: int) -> None:
        self.validations, self.saved = validations, time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        before, now = (
            step * self.validations // state.max_steps for step in (state.global_step - 1, state.global_step)
        )
        control.should_evaluate = now > before
        overdue = time.monotonic() - self.saved > SAVE_EVERY_SECONDS
        control.should_save = control.should_evaluate or overdue or state.global_step == state.max_steps

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder, self.saved = Path(args.output_dir), time.monotonic()
        (folder / f"checkpoint-{state.global_step}" / COMPLETE).touch()
        for checkpoint in folder.glob("checkpoint-*"):
            if _step_of(checkpoint) not in (state.global_step, _best_step(state)):
                (checkpoint / COMPLETE).unlink(missing_ok=True)
                shutil.rmtree(checkpoint)


class _Report(TrainerCallback):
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
