"""The small network that judges a crop, and its training."""

import re
import zlib
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from georeason.data.boxes import UNIT_SQUARE, Box, iou, remap
from georeason.support.progress import track

BUCKETS, WORDS = 1024, 32  # words are hashed, so that no tokenizer is needed; so many of a text count
CELL, HIDDEN, BATCH, RATE = 32, 128, 64, 3e-3
NEAR = 0.2  # the least IoU at which a crop shows where its box should have been


def word_ids(step: str, query: str) -> list[int]:
    """The two texts' words, each text with buckets of its own. 0 is padding."""
    ids = [
        1 + number * BUCKETS + zlib.crc32(word.encode()) % BUCKETS
        for number, text in enumerate((step, query))
        for word in [*dict.fromkeys(re.findall(r"[^\W\d_]+", text.lower()))][:WORDS]
    ]
    return ids + [0] * (2 * WORDS - len(ids))


def target(box: Box, truth: Box | None) -> list[float]:
    """The IoU, as a soft label; then how far each edge should move, in sides of the box."""
    edges = zip(remap(truth or box, box, UNIT_SQUARE), UNIT_SQUARE, strict=True)
    return [iou(box, truth) if truth else 0.0, *(max(-1, min(1, true - said)) for true, said in edges)]


def corrected(box: Box, edges: Sequence[float]) -> Box:
    """The true box, if `edges` are the last four values of its `target`."""
    return remap((edges[0], edges[1], 1 + edges[2], 1 + edges[3]), UNIT_SQUARE, box)


class LookHead(nn.Module):
    """From a crop's features and the words about it to the five values of `target`, the first as a logit."""

    mean: Tensor
    spread: Tensor

    def __init__(self, cells: int, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(cells, width))
        self.register_buffer("spread", torch.ones(cells, width))
        self.crop = nn.Sequential(nn.Linear(width, CELL), nn.GELU(), nn.Flatten(), nn.Linear(cells * CELL, HIDDEN))
        self.words = nn.EmbeddingBag(1 + 2 * BUCKETS, 2 * HIDDEN, mode="sum", padding_idx=0)
        self.verdict = nn.Sequential(nn.GELU(), nn.Linear(HIDDEN, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, 5))
        nn.init.zeros_(self.words.weight)  # a word that training never shows changes nothing

    def forward(self, features: Tensor, words: Tensor) -> Tensor:
        gate, shift = self.words(words).chunk(2, dim=1)
        return self.verdict(self.crop((features - self.mean) / self.spread) * (1 + gate) + shift)

    @torch.no_grad()
    def expected(self, features: Tensor, words: Sequence[list[int]]) -> list[list[float]]:
        """The `target` that it expects of each crop."""
        said = self(features, torch.tensor(words))
        return torch.cat([said[:, :1].sigmoid(), said[:, 1:]], dim=1).tolist()


def look_loss(said: Tensor, targets: Tensor) -> Tensor:
    edges = (said[:, 1:] - targets[:, 1:]).abs().mean(1) * (targets[:, 0] > NEAR)
    return F.binary_cross_entropy_with_logits(said[:, 0], targets[:, 0]) + edges.mean()


def fit_head(features: Tensor, words: Tensor, targets: Tensor, steps: int) -> LookHead:
    """It takes seconds on a CPU, so it needs neither a GPU nor checkpoints."""
    torch.manual_seed(0)
    head, some = LookHead(*features.shape[1:]), features[torch.randperm(len(features))[:1024]].float()
    head.mean, head.spread = some.mean(0), some.std(0, correction=0) + 0.01
    optimizer = torch.optim.AdamW(head.parameters(), RATE, weight_decay=0.1, fused=True)
    for step in track(range(steps), "Second look"):
        optimizer.param_groups[0]["lr"], rows = RATE * (1 - step / steps), torch.randint(len(features), (BATCH,))
        optimizer.zero_grad()
        look_loss(head(features[rows], words[rows]), targets[rows]).backward()
        optimizer.step()
    return head
