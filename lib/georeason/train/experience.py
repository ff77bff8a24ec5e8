"""What a step learns from: groups of sampled paths, their rewards, and their advantages."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerState

from georeason.data.answers import parse_answer
from georeason.data.examples import Example
from georeason.engine import Rollout
from georeason.engine.policy import Policy
from georeason.rewards.functions import RewardFunction, call_rewards
from georeason.support.errors import InputError
from georeason.train.grpo import SCALES, centred_advantages, group_advantages
from georeason.train.method import Advantages

Measured = dict[str, list[float]]


@dataclass(frozen=True)
class Group:
    """One question's paths. The other fields have an item for each."""

    example: Example
    paths: list[Rollout]
    rewards: list[dict[str, float | None]]  # by function
    extras: list[dict[str, Any]]  # what the functions gave to `log_extra`
    totals: Tensor  # NaN where no function applies

    @property
    def scores(self) -> list[float]:
        return [total for total in self.totals.tolist() if not math.isnan(total)]

    @property
    def is_equal(self) -> bool:
        """Then no path is better than another, and the group teaches nothing."""
        return len(set(self.scores)) < 2

    def advantages(self, function: Advantages, scaling: str, step_scores: Tensor) -> list[Tensor]:
        """For each token of each path. A path without a reward gets 0, and the others are judged without it."""
        scored = [i for i, missing in enumerate(self.totals.isnan().tolist()) if not missing]
        rewards, values = self.totals[scored], list(torch.zeros_like(self.totals))
        if scaling in SCALES:
            rewards = rewards / SCALES[scaling](rewards, step_scores)
            function = centred_advantages if function is group_advantages else function
        enough = len(scored) >= min(2, len(self.paths))
        found = list(function([self.paths[i] for i in scored], rewards)) if enough else values[: len(scored)]
        try:
            for i, value in zip(scored, found, strict=True):
                values[i] = torch.as_tensor(value)
            return [value.expand(len(path.nodes)) for value, path in zip(values, self.paths, strict=True)]
        except (RuntimeError, ValueError):
            message = "A Method's advantages must return, for each path, a number or one for each token."
            raise InputError(message) from None


def rewarded(
    policy: Policy,
    functions: Sequence[RewardFunction],
    questions: Sequence[tuple[Example, list[Rollout]]],
    state: TrainerState,
) -> tuple[list[Group], Measured]:
    """The groups, with rewards from functions that are called as TRL calls them; and figures for the log."""
    rows = [row for example, paths in questions for row in _rows(policy, example, paths)]
    columns = {name: [row.get(name) for row in rows] for name in set[str]().union(*rows)}
    metrics, extras = defaultdict[str, list[float]](list), defaultdict[str, list[Any]](list)
    parts = call_rewards(
        functions,
        **columns,
        trainer_state=state,
        log_metric=lambda name, value: metrics[name].append(float(value)),
        log_extra=lambda column, values: extras[column].extend(values),
    )
    for column, values in extras.items():
        if len(values) != len(rows):
            raise InputError(f"log_extra got {len(values)} values of {column!r}. Give {len(rows)}: one a completion.")
    table = torch.tensor([[math.nan if v is None else v for v in part] for part in parts.values()], dtype=torch.float64)
    totals, groups, first = table.nan_to_num().sum(0).masked_fill(table.isnan().all(0), math.nan), [], 0
    for example, paths in questions:
        span, first = range(first, first + len(paths)), first + len(paths)
        rewards, extra = ([{name: of[name][i] for name in of} for i in span] for of in (parts, extras))
        groups.append(Group(example, paths, rewards, extra, totals[span.start : span.stop]))
    figures = {f"rewards/{name}": [v for v in values if v is not None] for name, values in parts.items()}
    return groups, metrics | figures | _measure(policy, groups, [row["completions"][0]["content"] for row in rows])


def _rows(policy: Policy, example: Example, paths: list[Rollout]) -> Iterable[dict[str, Any]]:
    entities = policy.in_frame(example.entities, paths[0].leaf.tree.view)
    fields = dict(example) | {"entities": entities, "prompts": [{"role": "user", "content": example.query}]}
    for path in paths:
        reply = [{"role": "assistant", "content": policy.completion(path)}]
        yield {"records": example, "rollouts": path} | fields | {"completions": reply, "completion_ids": path.tokens}


def _measure(policy: Policy, groups: list[Group], texts: list[str]) -> Measured:
    paths = [path for group in groups for path in group.paths]
    return {
        "reward": [score for group in groups for score in group.scores],
        "equal_groups": [group.is_equal for group in groups],
        "entities_per_answer": [len(parse_answer(text).entities) for text in texts],
        "parse_rate": [policy.parses(text) for text in texts],
        "completion_length": [len(path.nodes) for path in paths],
        "sampled_tokens": [path.sampled for path in paths],
        "truncated": [not path.finished for path in paths],
        "entropy": [fmean(path.entropies) for path in paths],
    }
