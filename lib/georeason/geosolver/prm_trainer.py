"""Training GeoPRM: masked token-level binary cross-entropy, with an image's samples packed as one tree."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import TrainingArguments

from georeason.engine import Branch, Node, micro_batches
from georeason.geosolver.prm import HEAD, logits_at, new_head
from georeason.geosolver.process_data import soft_values
from georeason.geosolver.solver import Solver
from georeason.geosolver.tasks.problems import Problem
from georeason.support.batching import grouped
from georeason.train.adapters import without_dropout
from georeason.train.loop import Batch, Schedule, TreeTrainer, collate

WHOLE = 4  # one sample in this many keeps all its tokens, so that confidence stays low after an error


class Lesson(NamedTuple):
    problem: str
    trace: Branch
    labels: list[tuple[Node, float]]


def ranking_loss(logits: Tensor, values: Tensor) -> Tensor:
    """The logistic loss of each pair of one problem's samples, weighted by how much better the first is."""
    better = (values[:, None] - values).relu()
    return (better * F.softplus(logits - logits[:, None])).sum() / better.sum().clamp(min=1)


class PRMTrainer(TreeTrainer):
    """A row of `data` holds one image's samples: their problems' `ids`, their `tokens` and their `errors`.

    With `outcome_only`, a sample's last token is the only one that is taught. Otherwise `tail` masks its wrong tokens
    beyond that many and beyond the wrong step: the later ones teach little, and are most of the cost.

    `soft` teaches each step's last token its `soft_values` instead, for which it needs the data's `classes`. `ranking`
    is the weight of `ranking_loss`, on the samples' last tokens.
    """

    label = "GeoPRM"

    def __init__(
        self,
        solver: Solver,
        adapter: PeftModel,
        data: Dataset,
        problems: Mapping[str, Problem],
        schedule: Schedule,
        folder: Path,
        outcome_only: bool = False,
        tail: int | None = None,
        soft: bool = False,
        ranking: float = 0.0,
        classes: Sequence[str] = (),
    ) -> None:
        self.head = adapter.confidence_head = new_head(solver.backbone)  # there, the optimizer finds it
        super().__init__(
            schedule=schedule,
            validate=None,
            model=adapter,
            args=TrainingArguments(**schedule.arguments(folder)),
            train_dataset=data,
            data_collator=collate,
        )
        self.policy = self.solver = solver
        self.problems, self.outcome_only = problems, outcome_only
        self.tail = None if outcome_only or soft else tail
        self.soft, self.ranking, self.classes = soft, ranking, classes
        without_dropout(adapter)

    def losses(self, batch: Batch) -> Iterator[Tensor]:
        """The mean over the taught tokens of all samples, as if none were shared."""
        samples = [
            (name, self._cut(tokens, error) if self.tail and number % WHOLE else tokens, error)
            for row in batch.items
            for number, (name, tokens, error) in enumerate(zip(row["ids"], row["tokens"], row["errors"], strict=True))
        ]
        groups = grouped(samples, lambda sample: sample[0])
        problems, lessons = [self.problems[name] for name in groups], list[Lesson]()
        for problem, start, group in zip(problems, self.solver.ask(problems), groups.values(), strict=True):
            lessons += self._lessons(problem, [start.extend(s[1]) for s in group], [s[2] for s in group])
        batch.terms = sum(len(lesson.labels) for lesson in lessons)
        for rows in micro_batches([lesson.trace for lesson in lessons], self.solver.micro_batch_tokens):
            part = [lessons[row] for row in rows]  # of whole trees, so a problem's samples are together
            nodes, values = zip(*(pair for lesson in part for pair in lesson.labels), strict=True)
            logits = logits_at(self.solver.backbone, self.head, nodes)
            loss = F.binary_cross_entropy_with_logits(logits, torch.tensor(values).to(logits), reduction="sum")
            if self.ranking:
                each = zip(part, logits.split([len(lesson.labels) for lesson in part]), strict=True)
                for rivals in grouped(each, lambda pair: pair[0].problem).values():
                    lasts, terms = torch.stack([said[-1] for _, said in rivals]), sum(len(said) for _, said in rivals)
                    earned = torch.tensor([lesson.labels[-1][1] for lesson, _ in rivals]).to(lasts)
                    loss = loss + self.ranking * terms * ranking_loss(lasts, earned)
            yield loss / batch.terms

    def _lessons(self, problem: Problem, traces: list[Branch], errors: list[int]) -> list[Lesson]:
        if self.soft:
            ends = ([trace.nodes[end] for end in self.solver.step_ends(trace.tokens)] for trace in traces)
            values = soft_values(self.solver, problem, traces, self.classes)
            labels = [list(zip(*pair, strict=True)) for pair in zip(ends, values, strict=True)]
        else:
            pairs = zip(traces, errors, strict=True)
            labels = [[(node, float(index < error)) for index, node in enumerate(t.nodes)] for t, error in pairs]
        first = -1 if self.outcome_only else 0
        return [Lesson(problem.id, trace, taught[first:]) for trace, taught in zip(traces, labels, strict=True)]

    def _cut(self, tokens: list[int], error: int) -> list[int]:
        """The wrong step is kept whole, since its last token is the one that is read."""
        end = next((end for end in self.solver.step_ends(tokens) if end >= error), error)
        return tokens[: max(end + 1, error + (self.tail or 0))]

    def save_model(self, output_dir: str, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)
        if self.args.should_save:
            save_file(self.head.state_dict(), Path(output_dir, HEAD))

    def _load_from_checkpoint(self, checkpoint: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_checkpoint(checkpoint, *args, **kwargs)
        self.head.load_state_dict(load_file(Path(checkpoint, HEAD)))
