"""The one RL trainer. What it does is a `Method`."""

import random
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import TrainingArguments

from georeason.data.examples import Example
from georeason.engine import Rollout, Sampling, micro_batches, score
from georeason.engine.policy import Policy
from georeason.settings.rl import UpdateConfig
from georeason.support import distributed
from georeason.support.batching import batches
from georeason.support.errors import InputError
from georeason.train.adapters import FrozenAdapter, without_dropout
from georeason.train.experience import Group, Measured, rewarded
from georeason.train.loop import Batch, Schedule, TreeTrainer, Validate, collate
from georeason.train.losses import LOSSES, Tokens, chosen_loss, clipped_tokens, kl_divergence
from georeason.train.method import Method
from georeason.train.rollouts import RolloutRecord

SILENT_STEPS = 10


class Experience(Batch):
    """This process's paths of a step, with all that the step's updates share."""

    def __init__(
        self, paths: list[Rollout], advantages: list[Tensor], mean_length: float, measured: list[Measured]
    ) -> None:
        self.items, self.terms, self.advantages = paths, len(paths), advantages
        self.mean_length, self.measured = mean_length, measured  # these two are of all processes
        # Log-probabilities, from the first update. By path, since micro-batches change when memory runs out.
        self.reference: dict[int, Tensor] = {}
        self.old: dict[int, Tensor] = {}


class RLTrainer(TreeTrainer):
    """A step samples once, and makes `grpo_updates` updates. With a `record` folder, it keeps rollouts there.

    The KL reference is the adapter as it is handed over: the SFT policy, not the base model.
    """

    label = "GRPO"

    def __init__(
        self,
        policy: Policy,
        adapter: PeftModel,
        examples: Sequence[Example],
        schedule: Schedule,
        folder: Path,
        method: Method,
        *,
        temperature: float,
        beta: float,
        options: UpdateConfig = UpdateConfig(),  # noqa: B008  # it is frozen
        validate: Validate | None = None,
        record: Path | None = None,
    ) -> None:
        super().__init__(
            schedule=schedule,
            validate=validate,
            model=adapter,
            args=TrainingArguments(**schedule.arguments(folder)),
            train_dataset=[e if e.think is None else e.model_copy(update={"think": None}) for e in examples],
            data_collator=collate,
        )
        self.options, self.loss = options, chosen_loss(method.loss, options)
        self.policy, self.method = policy, method.bind(policy, adapter)
        self.sampling, self.beta, self.silent_steps = Sampling(policy.max_new_tokens, temperature), beta, 0
        self.reference = FrozenAdapter.copy_of(adapter) if beta else None
        self.record = RolloutRecord(policy, record) if record else None
        if self.record:
            self.add_callback(self.record)
        without_dropout(adapter)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        model.train()
        batch = self.experience(inputs["batch"])
        for _ in range(self.options.grpo_updates - 1):
            super().training_step(model, {"batch": batch})
            self._update()
        loss = super().training_step(model, {"batch": batch})  # `Trainer` makes the last update
        for measured in batch.measured:
            self._note(measured)
        return loss

    def _update(self) -> None:
        if self.args.max_grad_norm > 0:
            self.accelerator.clip_grad_norm_(self.model.parameters(), self.args.max_grad_norm)
        self.callback_handler.on_pre_optimizer_step(self.args, self.state, self.control)
        self.optimizer.step()
        self.callback_handler.on_optimizer_step(self.args, self.state, self.control)

    def experience(self, batch: Batch) -> Experience:
        """Processes meet here only outside `within_memory`, since one of them may repeat its work alone."""
        groups, measured = self._groups(batch.items)
        paths = [path for group in groups for path in group.paths]
        scores = distributed.gathered([score for group in groups for score in group.scores])
        lengths = distributed.gathered([len(path.nodes) for path in paths])
        in_step = torch.tensor(sorted(scores), dtype=torch.float64)
        advantages = [group.advantages(self.method.advantages, self.options.grpo_scaling, in_step) for group in groups]
        if self.record:
            places = distributed.share(range(len(batch.whole)))
            self.record.add(self.state, zip(places, groups, advantages, strict=True))
        per_path = [advantage for group in advantages for advantage in group]
        return Experience(paths, per_path, fmean(lengths), distributed.gathered(measured))

    def _groups(self, examples: Sequence[Example]) -> tuple[list[Group], list[Measured]]:
        """One for each example. In dynamic sampling, a group that teaches nothing gives way to a random question's."""
        groups, measured = dict[int, Group](), []
        seeds: dict[int, tuple[Any, ...]] = {
            place: (self.args.seed, self.state.global_step, example.id) for place, example in enumerate(examples)
        }
        for attempt in range(1 + self.options.grpo_resamples):
            if not seeds:
                break
            found, figures = self.policy.within_memory(partial(self._sample, examples, list(seeds.values())))
            groups.update(zip(seeds, found, strict=True))
            measured.append(figures)
            seeds = {place: (*seed, attempt) for place, seed in seeds.items() if groups[place].is_equal}
            examples = [random.Random(repr(seed)).choice(self.train_dataset) for seed in seeds.values()]
        return list(groups.values()), measured

    def _sample(self, examples: Sequence[Example], seeds: Sequence[Hashable]) -> tuple[list[Group], Measured]:
        policy, method, groups = self.policy, self.method, list[list[Rollout]]()
        size = policy.questions_at_once(getattr(method.explore, "leaves", 1))
        for some, their_seeds in zip(batches(examples, size), batches(seeds, size), strict=True):
            groups += method.explore(policy.backbone, policy.ask(some), self.sampling, their_seeds)
        if len(groups) != len(examples) or not all(groups):
            raise InputError("A Method's explore must return a list of one path or more for each question.")
        return rewarded(policy, method.rewards, list(zip(examples, groups, strict=True)), self.state)

    def losses(self, batch: Experience) -> Iterator[Tensor]:  # type: ignore[override]
        policy, paths, old = self.policy, batch.items, dict(batch.old)
        # Without a KL term, a path with no advantage has no gradient in any of our losses.
        skip = not self.beta and getattr(self.loss, "func", self.loss) in LOSSES.values()
        useful = [i for i, advantage in enumerate(batch.advantages) if not skip or advantage.any()]
        places = micro_batches([paths[i] for i in useful], policy.micro_batch_tokens)
        parts = [[useful[i] for i in part] for part in places]

        def logprobs_of(part: list[int]) -> list[Tensor]:
            return score(policy.backbone, [paths[i] for i in part], self.sampling.temperature)

        if self.reference and not batch.reference:
            with torch.no_grad(), self.reference():
                batch.reference = {i: each for part in parts for i, each in zip(part, logprobs_of(part), strict=True)}
        for part in parts:
            logprobs, lengths = torch.cat(logprobs_of(part)), [len(paths[i].nodes) for i in part]
            if not batch.old:  # the policy is still the one that sampled
                old.update(zip(part, logprobs.detach().split(lengths), strict=True))
            kl = kl_divergence(logprobs, _joined(batch.reference, part)) if self.beta else torch.zeros_like(logprobs)
            tokens = Tokens(
                logprobs=logprobs,
                old_logprobs=_joined(old, part),
                advantages=_joined(batch.advantages, part).to(logprobs),
                kl_penalty=self.beta * kl,
                lengths=lengths,
                paths_in_step=len(paths),
                mean_length=batch.mean_length,
                max_length=policy.max_new_tokens,
            )
            yield self.loss(tokens)
            self._note({"kl": kl.tolist()} if self.beta else {})
            self._note({"clipped": [*clipped_tokens(self.loss, tokens)]} if batch.old else {})
        batch.old = old

    def _note(self, measured: Measured) -> None:
        for name, values in measured.items():
            if values:
                self.measured[name] += values

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs, start_time)
        if "equal_groups" not in logs:
            return
        self.silent_steps = self.silent_steps + 1 if logs["equal_groups"] == 1 else 0
        if self.silent_steps == min(SILENT_STEPS, self.args.max_steps):
            print(f"GRPO has no signal: every group's rewards are equal. {_why_silent(logs)}", flush=True)


def _joined(by_path: dict[int, Tensor] | list[Tensor], part: list[int]) -> Tensor:
    return torch.cat([by_path[i] for i in part])


def _why_silent(step: dict[str, float]) -> str:
    if step["truncated"] > 0.5:
        return "Most completions run into max_new_tokens: raise it, or train SFT for longer."
    if step["parse_rate"] < 0.5:
        return "Most answers do not parse: train SFT for longer."
    if step["entropy"] < 0.01:
        return "The samples hardly differ: raise the temperature."
    return "The samples differ but score alike: the examples are too easy or too hard for this reward."
