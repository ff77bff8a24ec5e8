"""What every trainer adds to `transformers.Trainer`: micro-batches of trees, processes, validation and resuming."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate.data_loader import prepare_data_loader
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import PrinterCallback, Trainer, TrainerState, set_seed
from transformers.integrations import TensorBoardCallback

from georeason.engine.policy import Policy
from georeason.support import distributed
from georeason.support.batching import grouped
from georeason.train.all_weights import AllWeights, UpdateModel
from georeason.train.callbacks import Checkpoints, Report, best_step, last_checkpoint
from georeason.train.muon import MuonAdamW

SUMMED = ("sampled_tokens",)  # all else that a step measures is logged as its mean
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
    report_to: str = "none"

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
            "report_to": self.report_to,
            "run_name": "/".join(folder.parent.parts[-2:]),
            "save_strategy": "no",  # `Checkpoints` decides
            "disable_tqdm": True,
            "remove_unused_columns": False,
            "dataloader_pin_memory": False,
        }


class Batch:
    """Carries a step's Python objects past the data loader, which would search a list for tensors."""

    def __init__(self, whole: Any) -> None:
        self.whole, self.items = whole, distributed.share(whole)  # the second is this process's
        self.terms = 0  # what the loss is a mean over; `losses` sets it


def collate(items: Any) -> dict[str, Batch]:
    return {"batch": Batch(items)}


class TreeTrainer(Trainer):
    """A subclass gives `losses`. A batch is one optimizer step, however many micro-batches and processes."""

    label = "Training"
    policy: Policy

    def __init__(self, *, schedule: Schedule, validate: Validate | None, **kwargs: Any) -> None:
        kwargs["args"]._n_gpu = min(kwargs["args"].n_gpu, 1)  # else Trainer multiplies the batch by the GPUs it sees
        if schedule.optimizer == "muon":
            trained = [weight for weight in kwargs["model"].parameters() if weight.requires_grad]
            # A vector, or a head with one output, has nothing to orthogonalise.
            kinds, rate = grouped(trained, lambda weight: weight.ndim == 2 and len(weight) > 1), schedule.learning_rate
            kwargs["optimizers"] = MuonAdamW(kinds[True], kinds.get(False, []), rate, rate / 10), None
        super().__init__(**kwargs)
        self.validate, self.measured = validate, defaultdict[str, list[float]](list)
        self.remove_callback(PrinterCallback)
        self.add_callback(Checkpoints(schedule.validations if validate else 0))
        self.add_callback(Report(self.label))
        if isinstance(self.model, AllWeights):
            self.add_callback(UpdateModel)
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, TensorBoardCallback):  # by default it writes among the checkpoints, which go
                callback.logging_dir = callback.logging_dir or str(Path(self.args.output_dir).with_name("tensorboard"))

    def losses(self, batch: Batch) -> Iterator[Tensor]:
        """The parts of one step's loss. Each is backpropagated and freed before the next is made."""
        raise NotImplementedError

    def fit(self) -> list[dict[str, float]]:
        """Train, or go on from the last whole checkpoint. Leave the best weights in the model; return the log."""
        set_seed(self.args.seed)
        folder = Path(self.args.output_dir)
        last = last_checkpoint(folder)
        stored = TrainerState.load_from_json(str(last / "trainer_state.json")) if last else None
        if stored and stored.global_step == stored.max_steps:
            self.state = stored
        else:
            self.train(resume_from_checkpoint=last and str(last))
        self._load_from_checkpoint(str(folder / f"checkpoint-{best_step(self.state)}"))
        self.model.eval()
        return [entry for entry in self.state.log_history if "train_runtime" not in entry]

    def get_train_dataloader(self) -> DataLoader:
        """Every process reads the batches that a single one would, and takes its share of each."""
        size = self.args.per_device_train_batch_size
        loader = DataLoader(self.train_dataset, size, shuffle=True, collate_fn=self.data_collator)
        return prepare_data_loader(loader, num_processes=1, process_index=0, use_seedable_sampler=True)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        model.train()
        batch = inputs["batch"]
        loss = self.policy.within_memory(partial(self._gradients, batch))
        total = distributed.pool_gradients([w for w in model.parameters() if w.requires_grad], loss, batch.terms)
        measured, self.measured = distributed.gathered([self.measured]), defaultdict(list)
        for name, values in (item for part in measured for item in part.items()):
            self.measured[name] += values
        if not total.isfinite():
            raise FloatingPointError(f"The loss is {total} at step {self.state.global_step}. Lower the learning rate.")
        return total

    def _gradients(self, batch: Batch) -> Tensor:
        self.model.zero_grad()  # an attempt that ran out of memory may have left some
        self.measured.clear()
        total = torch.zeros((), device=self.args.device)
        for loss in self.losses(batch) if batch.items else ():
            self.accelerator.backward(loss)
            total += loss.detach()
        return total

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        assert self.validate is not None
        metrics = {f"eval_{name}": value for name, value in self.validate().items()}
        self.log(dict(metrics))
        self.control.should_evaluate = False
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        logs |= {name: sum(values) / (1 if name in SUMMED else len(values)) for name, values in self.measured.items()}
        self.measured.clear()
        super().log(logs, start_time)
