"""A policy for GeoSolver's six tasks, whose reasoning comes in steps."""

import re
from collections.abc import Sequence
from functools import cached_property

from georeason.answers import TAGS, answer_block, map_written_boxes, write_box
from georeason.backbones import View
from georeason.boxes import Box, remap
from georeason.data.examples import Example
from georeason.data.images import image_size
from georeason.engine import Branch, Node
from georeason.errors import InputError
from georeason.policy import Policy
from georeason.tasks.outcomes import outcome
from georeason.tasks.problems import Problem
from georeason.tasks.traces import FORMATS, read_reply, true_trace

_LINE = re.compile(r"[^\n]*\n+|[^\n]+")
_TAG = re.compile("|".join(TAGS))


class Solver(Policy):
    def wording(self, example: Example) -> str:
        return example.query + FORMATS[example.task]

    def teach(self, examples: Sequence[Example]) -> list[Branch]:
        return [
            start.extend(self.trace_tokens(_true_trace(example, start.tree.view.size), start.tree.view))
            for example, start in zip(examples, self.ask(examples), strict=True)
        ]

    def trace_tokens(self, trace: str, view: View) -> list[int]:
        """A whole trace, given in pixels. Each step is encoded by itself, so that it ends with a token."""
        text = self.from_pixels(trace.removeprefix("<think>") if self.opened else trace, view.size, view.resized)
        steps = _LINE.findall(text)
        return [*(token for step in steps for token in self.step_tokens(step)), self.backbone.stop_tokens[0]]

    def step_tokens(self, step: str) -> list[int]:
        """The tags may be control tokens. Any other control token's spelling stays text."""
        if not self.backbone.spells_control(_TAG.sub("", step)):
            return self.backbone.tokenizer.encode(step, add_special_tokens=False)
        return self.backbone.encode_text(step)

    def from_pixels(self, text: str, size: tuple[int, int], resized: tuple[int, int]) -> str:
        frame, canvas = self.backbone.frame, self.backbone.canvas(size)

        def rewrite(box: Box) -> str:
            return write_box(frame.snap(remap(box, canvas, frame.bounds(resized))), frame.number_format)

        return map_written_boxes(text, rewrite)

    def to_pixels(self, text: str, view: View) -> str:
        bounds, canvas = self.backbone.frame.bounds(view.resized), self.backbone.canvas(view.size)
        return map_written_boxes(text, lambda box: write_box(remap(box, bounds, canvas), ".2f"))

    @cached_property
    def line_ends(self) -> frozenset[int]:
        """The tokens that end a step."""
        tokenizer = self.backbone.tokenizer
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        return frozenset(token for token, text in enumerate(texts) if "\n" in text)

    def step_ends(self, tokens: Sequence[int]) -> list[int]:
        """The index of each step's last token."""
        return [index for index, token in enumerate(tokens[:-1]) if token in self.line_ends] + [len(tokens) - 1]

    def parses(self, completion: str) -> bool:
        return bool(answer_block(completion).strip())

    def outcomes(self, problems: Sequence[Problem], traces: Sequence[Branch]) -> list[float]:
        """Equal traces are judged once. Two problems may word one question alike, and so share its traces."""
        values: dict[tuple[str, Node], float] = {}
        for problem, trace in zip(problems, traces, strict=True):
            if (key := (problem.id, trace.leaf)) not in values:
                reply = read_reply(problem.task, self.prediction(problem, trace))
                values[key] = outcome(problem.task, reply, problem.truths)
        return [values[problem.id, trace.leaf] for problem, trace in zip(problems, traces, strict=True)]

    def check_lengths(self, examples: Sequence[Example], limit: int, taught: bool) -> None:
        super().check_lengths(examples, limit, taught=False)
        for example in examples if taught else ():
            size = image_size(example.image)
            text = self.from_pixels(_true_trace(example, size), size, size)
            if (length := len(self.step_tokens(text))) >= self.max_new_tokens:
                raise InputError(
                    f"Problem {example.id!r} has a trace of {length} tokens, and the limit is {self.max_new_tokens}. "
                    "Nothing is ever cut: shorten it, or raise solver_max_tokens."
                )


def _true_trace(example: Example, size: tuple[int, int]) -> str:
    assert isinstance(example, Problem)
    return true_trace(example, size)
