"""A policy for GeoSolver's six tasks, whose reasoning comes in steps: lines, or the sentences of prose."""

import re
from collections.abc import Sequence
from functools import cached_property

from georeason.backbones import View
from georeason.data.answers import answer_block, find_written_boxes, write_box
from georeason.data.boxes import Box, remap
from georeason.data.examples import Example, Prediction
from georeason.data.images import image_size
from georeason.engine import Branch, Node
from georeason.engine.policy import Policy
from georeason.geosolver.tasks.outcomes import outcome
from georeason.geosolver.tasks.problems import Problem, as_problems
from georeason.geosolver.tasks.prose import is_point, map_marks, write_mark
from georeason.geosolver.tasks.traces import BOX_REQUEST, FORMATS, read_reply, true_trace
from georeason.support.errors import InputError
from georeason.support.progress import track

MOST_LEFT_OUT = 0.05  # of the training traces, for their length
_LINE = re.compile(r"[^\n]*\n+|[^\n]+")
_SENTENCE_END = re.compile(r"[.!?。]['\"”]?$")
_ANSWER = re.compile("(?<=<answer>).*?(?=</answer>)", re.DOTALL)


class Solver(Policy):
    @property
    def in_prose(self) -> bool:
        """Whether it is asked and answers as in Geo-CoT380k. An instruction that holds {query} chooses that."""
        return "{query}" in self.instruction

    def wording(self, example: Example) -> str:
        return self.request(example.query, example.task, getattr(example, "verbatim", False))

    def request(self, query: str, task: str, verbatim: bool = False) -> str:
        """A query, with whatever says how to answer it."""
        if not self.in_prose:
            return query + FORMATS[task]
        return BOX_REQUEST.format(query) if task == "grounding" and not verbatim else query

    def targets(self, examples: Sequence[Example]) -> list[Branch]:
        return [
            start.extend(self.trace_tokens(true_trace(problem, start.tree.view.size), start.tree.view))
            for problem, start in zip(as_problems(examples), self.ask(examples), strict=True)
        ]

    def trace_tokens(self, trace: str, view: View) -> list[int]:
        """A whole trace, given in pixels. Lines are encoded one by one, so that each ends with a token."""
        text = self.from_pixels(trace.removeprefix("<think>") if self.opened else trace, view.size, view.resized)
        parts = enumerate([text] if self.in_prose else _LINE.findall(text))
        return self.backbone.ended([t for n, part in parts for t in self.backbone.encode_reply(part, continues=n > 0)])

    def from_pixels(self, text: str, size: tuple[int, int], resized: tuple[int, int]) -> str:
        """The text with its marks in this model's frame and spelling."""
        frame, canvas = self.backbone.frame, self.backbone.canvas(size)

        def rewrite(mark: Box) -> str:
            mark = remap(mark, canvas, frame.bounds(resized))
            if is_point(mark):
                return write_mark(mark, frame.number_format)
            return (write_mark if self.in_prose else write_box)(frame.snap(mark), frame.number_format)

        def as_list(answer: re.Match[str]) -> str:
            boxes = [write_box(box, frame.number_format, flat=True) for box in find_written_boxes(answer[0])]
            return f"[{', '.join(boxes)}]" if boxes else answer[0]

        text = map_marks(text, rewrite)
        return _ANSWER.sub(as_list, text) if self.in_prose else text

    def to_pixels(self, text: str, view: View) -> str:
        bounds, canvas = self.backbone.frame.bounds(view.resized), self.backbone.canvas(view.size)
        return map_marks(text, lambda mark: write_mark(remap(mark, bounds, canvas)))

    def prediction(self, example: Example, branch: Branch, lenient: bool = False) -> Prediction:
        """In prose, an answer's boxes have no roles."""
        return super().prediction(example, branch, lenient or (self.in_prose and self.parses(self.completion(branch))))

    @cached_property
    def line_ends(self) -> frozenset[int]:
        """The tokens that end a step: those with a line break and, in prose, those that end a sentence."""
        tokenizer = self.backbone.tokenizer
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        decimal_point = "." if self.backbone.frame.decimals else None
        return frozenset(
            token
            for token, text in enumerate(texts)
            if "\n" in text or (self.in_prose and text != decimal_point and _SENTENCE_END.search(text))
        )

    def step_ends(self, tokens: Sequence[int]) -> list[int]:
        """The index of each step's last token."""
        return [index for index, token in enumerate(tokens[:-1]) if token in self.line_ends] + [len(tokens) - 1]

    def parses(self, completion: str) -> bool:
        return bool(answer_block(completion).strip())

    def fitting(self, problems: Sequence[Problem], limit: int) -> list[Problem]:
        """The problems whose true traces fit, alone in `max_new_tokens` and with their prompts in `limit`.

        Nothing is cut. A few that are too long are left out, with a message; more are refused.
        """
        kept, long = list[Problem](), list[str]()
        for problem in track(problems, "Measuring traces"):
            size = image_size(problem.image)
            prompt = self.prompt_length(problem)
            trace = len(self.backbone.encode_reply(self.from_pixels(true_trace(problem, size), size, size))) + 1
            if trace <= min(self.max_new_tokens, limit - prompt):
                kept.append(problem)
            else:
                long.append(f"{problem.id!r} with {prompt} prompt and {trace} trace tokens")
        if long:
            message = (
                f"{len(long):,} of {len(problems):,} problems are too long, such as {long[0]}. The limits are "
                f"solver_max_tokens={self.max_new_tokens} and sft_max_length={limit}, and nothing is ever cut."
            )
            if len(long) > MOST_LEFT_OUT * len(problems):
                raise InputError(f"{message} Raise them, or shorten the traces.")
            print(f"{message} SFT leaves them out.")
        return kept


def outcomes(policy: Policy, problems: Sequence[Problem], traces: Sequence[Branch]) -> list[float]:
    """Equal traces are judged once. Two problems may word one question alike, and so share its traces."""
    values: dict[tuple[str, Node], float] = {}
    for problem, trace in zip(problems, traces, strict=True):
        if (key := (problem.id, trace.leaf)) not in values:
            reply = read_reply(problem.task, policy.prediction(problem, trace))
            values[key] = outcome(problem.task, reply, problem.truths)
    return [values[problem.id, trace.leaf] for problem, trace in zip(problems, traces, strict=True)]
