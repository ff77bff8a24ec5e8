"""GeoPRM: a linear head on the SFT model, which gives its confidence in a trace at every token."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch import Tensor, nn

from georeason.backbones import Backbone
from georeason.data.boxes import Box
from georeason.engine import Branch, KVCache, Node, Rollout, hidden_states, micro_batches
from georeason.engine.policy import Policy
from georeason.geosolver.solver import Solver
from georeason.geosolver.tasks.problems import Problem
from georeason.runs.content import check_same_base
from georeason.runs.folders import Run
from georeason.support.errors import InputError
from georeason.train.adapters import FrozenAdapter

HEAD = "head.safetensors"


def new_head(backbone: Backbone) -> nn.Linear:
    """It starts at a confidence of one half."""
    head = nn.Linear(backbone.head.in_features, 1, device=backbone.device)
    for weight in head.parameters():
        nn.init.zeros_(weight)
    return head


def logits_at(backbone: Backbone, head: nn.Linear, nodes: Sequence[Node], cache: KVCache | None = None) -> Tensor:
    return head(hidden_states(backbone, nodes, cache).float())[:, 0]


@dataclass(frozen=True)
class GeoPRM:
    """`weights` is entered for each pass, to put its adapter on base weights that it shares with a policy."""

    solver: Solver
    head: nn.Linear
    weights: Callable[[], AbstractContextManager[None]] = nullcontext

    @torch.no_grad()
    def at(self, nodes: Sequence[Node], cache: KVCache | None = None) -> list[float]:
        with self.weights():
            return logits_at(self.solver.backbone, self.head, nodes, cache).double().sigmoid().tolist()

    def steps(self, problems: Sequence[Problem], traces: Sequence[Branch]) -> list[list[float]]:
        """The confidence in each step of its own solver's traces, in batches that fit in memory."""
        found: dict[int, list[float]] = {}
        for rows in micro_batches(traces, 4 * self.solver.token_budget):
            scored = StepScorer(self, self.solver).steps([problems[row] for row in rows], [traces[row] for row in rows])
            found |= dict(zip(rows, scored, strict=True))
        return [found[row] for row in range(len(traces))]


def attach_prm(policy: Policy, adapter: PeftModel, run: Run) -> GeoPRM:
    """A stored GeoPRM, as a further adapter on the policy's base weights."""
    if not isinstance(policy, Solver):
        raise InputError("GeoPRM judges steps, which this model does not write. Start from a GeoSolver run.")
    check_same_base(run, policy.description)
    return GeoPRM(policy, stored_head(policy.backbone, run), FrozenAdapter.stored(adapter, run.adapter))


def stored_head(backbone: Backbone, run: Run) -> nn.Linear:
    if not (run.folder / HEAD).is_file():
        raise InputError(f"{run.folder} is not a finished GeoPRM run. Give a folder such as runs/BACKBONE/prm.")
    head = new_head(backbone)
    head.load_state_dict(load_file(run.folder / HEAD))
    return head


class StepScorer:
    """A GeoPRM following one generator's traces. With a `cache`, it reads what is new since the last call.

    Another model's trace is rewritten step by step in the GeoPRM's own tokens and box frame.
    """

    def __init__(self, prm: GeoPRM, generator: Solver, cache: KVCache | None = None) -> None:
        self.prm, self.generator, self.cache = prm, generator, cache
        self._mirrors: dict[Node, Node] = {}  # from the end of a question or step, to the same place in our trees

    def steps(self, problems: Sequence[Problem], traces: Sequence[Branch]) -> list[list[float]]:
        """The confidence at each step's last token."""
        ends = self.ends(problems, traces)
        values = iter(self.prm.at([node for nodes in ends for node in nodes], self.cache))
        return [[next(values) for _ in nodes] for nodes in ends]

    def ends(self, problems: Sequence[Problem], traces: Sequence[Branch]) -> list[list[Node]]:
        ends = [[trace.nodes[index] for index in self.generator.step_ends(trace.tokens)] for trace in traces]
        if self.generator is self.prm.solver:
            return ends
        asked = {t.start: problem for problem, t in zip(problems, traces, strict=True) if t.start not in self._mirrors}
        self._mirrors.update(zip(asked, self.prm.solver.ask(list(asked.values())), strict=True))
        for trace, nodes in zip(traces, ends, strict=True):
            for start, end in zip([trace.start, *nodes], nodes, strict=False):
                if end not in self._mirrors:
                    self._mirrors[end] = self._rewritten(Branch(start, end), first=start == trace.start)
        return [[self._mirrors[end] for end in nodes] for nodes in ends]

    def boxes(self, trace: Branch) -> dict[Box, float]:
        """Unlike a second look, it judges no box by itself."""
        return {}

    def new_tokens(self, rollout: Rollout) -> int:
        """How many of our tokens a rollout that has been read has beyond its stem."""
        if self.generator is self.prm.solver:
            return rollout.sampled
        stem = rollout.nodes[rollout.inherited - 1] if rollout.inherited else rollout.start
        return len(Branch(self._mirrors[stem], self._mirrors[rollout.leaf]).nodes)

    def _rewritten(self, step: Branch, first: bool) -> Node:
        theirs, ours, start = self.generator, self.prm.solver, self._mirrors[step.start]
        text, view = theirs.backbone.decode(step.tokens), start.tree.view
        if first:
            text = (theirs.opened + text).removeprefix("<think>" if ours.opened else "")
        text = ours.from_pixels(theirs.to_pixels(text, step.leaf.tree.view), view.size, view.resized)
        tokens = ours.backbone.encode_reply(text, continues=not first)
        is_last = step.tokens[-1] in theirs.backbone.stop_tokens
        return start.extend(ours.backbone.ended(tokens) if is_last else tokens).leaf
