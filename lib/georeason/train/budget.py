"""RL that ends when it has sampled a number of tokens, so that methods with different trees cost the same."""

import math
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback

from georeason.train.rl import RLTrainer


class BudgetedTrainer(RLTrainer):
    """Warm-up and cosine decay follow the tokens spent. The schedule's steps are only an upper bound."""

    def __init__(self, *args: Any, budget: int, warmup: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.budget, self.warmup = budget, warmup
        self.callback_handler.callbacks.insert(1, _Budget(self))  # after the default flow, and before checkpoints

    @property
    def spent(self) -> float:
        logged = sum(entry.get("sampled_tokens", 0) for entry in self.state.log_history)
        return logged + sum(self.measured.get("sampled_tokens", ()))

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> LambdaLR:
        def factor(_: int) -> float:
            done = min(1.0, self.spent / self.budget)
            if done < self.warmup:
                return done / self.warmup
            return (1 + math.cos(math.pi * (done - self.warmup) / (1 - self.warmup or 1))) / 2

        self.lr_scheduler = LambdaLR(optimizer or self.optimizer, factor)
        return self.lr_scheduler


class _Budget(TrainerCallback):
    def __init__(self, trainer: BudgetedTrainer) -> None:
        self.trainer = trainer

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        expected = math.ceil(state.global_step * self.trainer.budget / self.trainer.spent)
        state.max_steps = max(state.global_step, min(expected, args.max_steps))
        control.should_training_stop = state.global_step == state.max_steps
