"""The peer where TRL has none: a Qwen model's own `generate` and `forward`, on rows that begin with one prompt."""

import torch
from torch import Tensor

from georeason.bench.workload import PEER_MICRO_BATCH, RATE, TEMPERATURE, Workload
from georeason.data.answers import INSTRUCTION
from georeason.data.images import open_image
from georeason.geosolver.prm import new_head
from georeason.geosolver.tasks.problems import Problem
from georeason.geosolver.tasks.traces import FORMATS
from georeason.train.adapters import Frozen, FrozenAdapter, new_adapter


class Stock:
    """Until `adapt`, it has no adapter, as if each had been merged into a model of its own."""

    def __init__(self, load: Workload) -> None:
        self.load, self.backbone = load, load.backbone()
        self.model, self.head = self.backbone.model, new_head(self.backbone)
        self.suppress = load.set_lengths(self.backbone)

    def adapt(self) -> tuple[Frozen, torch.optim.Optimizer]:
        adapter = new_adapter(self.backbone, rank=8, alpha=32)
        trained = [weight for weight in (*adapter.parameters(), *self.head.parameters()) if weight.requires_grad]
        return FrozenAdapter.copy_of(adapter), torch.optim.AdamW(trained, RATE)

    def ask(self, problem: Problem) -> Tensor:
        text = self.backbone.prompt(INSTRUCTION, problem.query + FORMATS[problem.task])
        self.image = self.backbone.process([open_image(problem.image)], [text])
        return self.image["input_ids"]

    def generate(self, rows: Tensor, each: int, tokens: int | None = None) -> Tensor:
        """That many more tokens, or up to the end of the completion."""
        sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "suppress_tokens": self.suppress}
        length = rows.shape[1] + tokens if tokens else self.image["input_ids"].shape[1] + self.load.new_tokens
        return self.model.generate(**self._inputs(rows), **sampling, max_length=length, num_return_sequences=each)

    def logits(self, rows: Tensor, last: int) -> Tensor:
        """The reward head's, at the last tokens."""
        hidden = self.model.model(**self._inputs(rows), use_cache=False).last_hidden_state
        return self.head(hidden[:, -last:].float())[..., 0]

    @torch.no_grad()
    def verify(self, rows: Tensor) -> Tensor:
        return torch.cat([self.logits(part, 1)[:, 0].sigmoid() for part in rows.split(PEER_MICRO_BATCH)])

    def logprobs(self, rows: Tensor) -> Tensor:
        logits = self.model(**self._inputs(rows), use_cache=False, logits_to_keep=self.load.new_tokens + 1).logits[
            :, :-1
        ]
        table = (logits.float() / TEMPERATURE).index_fill_(2, self.backbone.masked_tokens, -torch.inf).log_softmax(-1)
        return table.gather(2, rows[:, -self.load.new_tokens :, None])[..., 0]

    def _inputs(self, rows: Tensor) -> dict[str, Tensor]:
        images = {name: self.image[name].repeat(len(rows), 1) for name in ("pixel_values", "image_grid_thw")}
        kinds = (rows == self.model.config.image_token_id).int()
        return images | {"input_ids": rows, "attention_mask": torch.ones_like(rows), "mm_token_type_ids": kinds}
