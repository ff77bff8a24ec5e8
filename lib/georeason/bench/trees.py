"""GeoSolver's two headline cases, beside the same work done one sequence at a time by stock transformers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from georeason.answers import INSTRUCTION
from georeason.backbones import Backbone
from georeason.bench.workload import (
    BETA,
    NEW_TOKENS,
    PEER_MICRO_BATCH,
    RATE,
    TEMPERATURE,
    Job,
    never_stop,
    new_backbone,
    varied_reward,
)
from georeason.data.images import open_image
from georeason.engine import Node, Rollout
from georeason.pipeline.alignment import TaskReward
from georeason.prm import GeoPRM, new_head
from georeason.search.arena import Arena
from georeason.search.sampling import best_of_n, sample
from georeason.solver import Solver
from georeason.tasks.problems import Problem
from georeason.tasks.traces import FORMATS
from georeason.train.grpo import kl_divergence, token_losses
from georeason.train.loop import Schedule
from georeason.train.lora import Snapshot, new_adapter
from georeason.train.rl import RLTrainer
from georeason.train.tree_grpo import EntropyTree, tree_advantages

BUDGET = 32
FORKS = (NEW_TOKENS // 3, 2 * NEW_TOKENS // 3)  # fixed, so that both sides grow a tree of one shape


class _EvenTree(EntropyTree):
    def _stems(self, paths: Sequence[Rollout], used: set[Node]) -> list[Rollout]:
        return [paths[0].before(index) for index in FORKS]


def our_best_of_32(job: Job) -> None:
    solver, _, prm = _our_models()

    def search(problem: Problem) -> int:
        return best_of_n([trace.score for trace in sample(Arena(solver, prm, [problem], TEMPERATURE), BUDGET)[0]])

    job.repeat(search)


def our_tree_step(job: Job) -> None:
    solver, adapter, prm = _our_models()
    method: dict[str, Any] = {"explore": _EvenTree(), "advantages": tree_advantages, "beta": BETA}
    method |= {"rewards": [TaskReward(solver, prm), varied_reward], "temperature": TEMPERATURE}
    job.train(RLTrainer(solver, adapter, job.problems(1), Schedule(job.steps + 1, 1, RATE), job.folder, **method))


def their_best_of_32(job: Job) -> None:
    """Without adapters, as if each had been merged into a model of its own."""
    stock = _Stock(new_backbone())

    def search(problem: Problem) -> int:
        stock.ask(problem)
        return best_of_n(stock.verify(stock.generate(stock.prompt, BUDGET)).tolist())

    job.repeat(search)


def their_tree_step(job: Job) -> None:
    stock, tree = _Stock(new_backbone()), EntropyTree()
    adapter = new_adapter(stock.backbone, rank=8, alpha=32)
    frozen, optimizer = Snapshot(adapter), torch.optim.AdamW([w for w in adapter.parameters() if w.requires_grad], RATE)

    def step(problem: Problem) -> None:
        stock.ask(problem)
        chains = stock.generate(stock.prompt, tree.chains)
        forks = (stock.generate(chains[:, : fork - NEW_TOKENS], tree.continuations) for fork in FORKS)
        paths = torch.cat([chains, *forks])
        with frozen():
            rewards = stock.verify(paths) + torch.tensor(varied_reward(paths.tolist()), device=paths.device)
        for own, advantages in zip(
            *(x.split(PEER_MICRO_BATCH) for x in (paths, rewards - rewards.mean())), strict=True
        ):
            with torch.no_grad(), frozen():
                reference = stock.logprobs(own)
            logprobs = stock.logprobs(own)
            losses = token_losses(logprobs, advantages[:, None], kl_divergence(logprobs, reference), BETA)
            (losses.mean(1).sum() / len(paths)).backward()
        optimizer.step()
        optimizer.zero_grad()

    job.repeat(step)


def _our_models() -> tuple[Solver, Any, GeoPRM]:
    solver = Solver(backbone := new_backbone(), NEW_TOKENS, INSTRUCTION)
    adapter = new_adapter(backbone, rank=8, alpha=32)
    never_stop(backbone)
    return solver, adapter, GeoPRM(solver, new_head(backbone), Snapshot(adapter))


class _Stock:
    """The model's own `generate` and `forward`, on rows of token ids that all begin with one prompt."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone, self.model, self.head = backbone, backbone.model, new_head(backbone)
        self.suppress = never_stop(backbone)

    def ask(self, problem: Problem) -> None:
        text = self.backbone.prompt(INSTRUCTION, problem.query + FORMATS[problem.task])
        self.image = self.backbone.process([open_image(problem.image)], [text])
        self.prompt = self.image["input_ids"]

    def generate(self, rows: Tensor, each: int) -> Tensor:
        sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "suppress_tokens": self.suppress}
        length = self.prompt.shape[1] + NEW_TOKENS
        return self.model.generate(**self._inputs(rows), **sampling, max_length=length, num_return_sequences=each)

    @torch.no_grad()
    def verify(self, rows: Tensor) -> Tensor:
        batches = (self.model.model(**self._inputs(own), use_cache=False) for own in rows.split(PEER_MICRO_BATCH))
        return torch.cat([self.head(own.last_hidden_state[:, -1].float())[:, 0].sigmoid() for own in batches])

    def logprobs(self, rows: Tensor) -> Tensor:
        logits = self.model(**self._inputs(rows), use_cache=False, logits_to_keep=NEW_TOKENS + 1).logits[:, :-1]
        return (logits.float() / TEMPERATURE).log_softmax(-1).gather(2, rows[:, -NEW_TOKENS:, None])[..., 0]

    def _inputs(self, rows: Tensor) -> dict[str, Tensor]:
        images = {name: self.image[name].repeat(len(rows), 1) for name in ("pixel_values", "image_grid_thw")}
        kinds = (rows == self.model.config.image_token_id).int()
        return images | {"input_ids": rows, "attention_mask": torch.ones_like(rows), "mm_token_type_ids": kinds}
