"""Stage I: supervised fine-tuning on the examples with reasoning, with loss on the completion only."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from datasets import Dataset
from peft import PeftModel
from torch import Tensor
from trl import SFTConfig, SFTTrainer

from georeason.data.examples import Example, by_image
from georeason.engine import micro_batches, score
from georeason.engine.policy import Policy
from georeason.train.dropout import SeededDropout
from georeason.train.loop import Batch, Schedule, TreeTrainer, Validate, collate


class SupervisedTrainer(TreeTrainer, SFTTrainer):
    """TRL's trainer, with each image's questions and answers packed into one tree. A batch counts images."""

    label = "SFT"

    def __init__(
        self,
        policy: Policy,
        adapter: PeftModel,
        examples: Sequence[Example],
        schedule: Schedule,
        folder: Path,
        validate: Validate | None = None,
    ) -> None:
        self.policy, self.groups = policy, by_image(examples)
        self.dropout = SeededDropout(policy.backbone, adapter)
        super().__init__(
            schedule=schedule,
            validate=validate,
            model=adapter,
            args=SFTConfig(
                **schedule.arguments(folder), max_length=None, dataset_kwargs={"skip_prepare_dataset": True}
            ),
            train_dataset=Dataset.from_dict({"group": range(len(self.groups))}),
            data_collator=lambda rows: collate([self.groups[row["group"]] for row in rows]),
            processing_class=policy.backbone.processor,
        )

    def losses(self, batch: Batch) -> Iterator[Tensor]:
        self.dropout.seed = hash((self.args.seed, self.state.global_step))
        answers = self.policy.targets([example for group in batch.items for example in group])
        batch.terms = sum(len(answer.nodes) for answer in answers)
        for indices in micro_batches(answers, self.policy.micro_batch_tokens):
            yield -torch.cat(score(self.policy.backbone, [answers[i] for i in indices])).sum() / batch.terms
