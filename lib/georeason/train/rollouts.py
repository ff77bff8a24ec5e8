"""`rollouts.jsonl`: a bounded sample of what the policy wrote in training, and what it earned."""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor
from transformers import TrainerCallback, TrainerState

from georeason.engine.policy import Policy
from georeason.support import distributed
from georeason.support.errors import InputError
from georeason.support.files import write_text
from georeason.train.experience import Group

ROLLOUTS = "rollouts.jsonl"
STEPS, GROUPS = 100, 4  # the most steps that are kept, beside the last; and the most groups of each


def read_rollouts(run: Any) -> list[dict[str, Any]]:
    """A dictionary for each recorded sample of an RL run, which is a `Run` or its folder. It may still be training."""
    if not (path := Path(run, ROLLOUTS).expanduser()).is_file():
        raise InputError(f"{path} does not exist. Give the folder of an RL run of version 0.6 or later.")
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]  # a kill can leave half a line
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or delete it.") from None


class RolloutRecord(TrainerCallback):
    def __init__(self, policy: Policy, folder: Path) -> None:
        self.policy, self.path = policy, folder / ROLLOUTS

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        distributed.on_main_process(partial(self._keep_before, state.global_step + 1))  # the rest are taken again

    def add(self, state: TrainerState, groups: Iterable[tuple[int, Group, list[Tensor]]]) -> None:
        """This process's groups, each with its place in the step and its advantages. All processes must call it."""
        step = state.global_step + 1
        if step > 1 and _stride(step) > _stride(step - 1):
            distributed.on_main_process(partial(self._keep_before, step))
        if (step - 1) % _stride(step) == 0 or step == state.max_steps:
            ours = [(at, self._lines(step, at, group, advantages)) for at, group, advantages in groups if at < GROUPS]
            distributed.on_main_process(partial(self._append, sorted(distributed.gathered(ours))))

    def _keep_before(self, step: int) -> None:
        rows = read_rollouts(self.path.parent) if step > 1 and self.path.exists() else []
        kept = (row for row in rows if row["step"] < step and (row["step"] - 1) % _stride(step) == 0)
        write_text(self.path, "".join(map(_line, kept)))

    def _append(self, groups: list[tuple[int, list[str]]]) -> None:
        with self.path.open("a") as file:
            file.writelines(line for _, lines in groups for line in lines)

    def _lines(self, step: int, place: int, group: Group, advantages: list[Tensor]) -> list[str]:
        lines = []
        for path, rewards, extra, advantage in zip(group.paths, group.rewards, group.extras, advantages, strict=True):
            answer = self.policy.prediction(group.example, path).model_dump(include={"id", "completion", "entities"})
            earned = {"rewards": rewards, "advantage": round(fmean(advantage.tolist()), 6), "extra": extra}
            lines.append(_line({"step": step, "group": place} | answer | earned))
        return lines


def _stride(step: int) -> int:
    """Between recorded steps. It doubles as a run goes on, since one with a token budget does not know its length."""
    return 1 << ((step - 1) // STEPS).bit_length()


def _line(row: dict[str, Any]) -> str:
    return json.dumps(row, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value)) + "\n"
