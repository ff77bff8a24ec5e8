"""The model's answer for each of some windows: greedy, or the one that a search's rule chooses."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from georeason.data.answers import TAGS, Entity, after_reasoning, boxes_of, remap_entities
from georeason.data.boxes import Box, intersection, is_valid, whole
from georeason.data.examples import Example, Prediction
from georeason.engine import Sampling, grow
from georeason.engine.policy import Policy
from georeason.geosolver.search.mending import Samples, mend
from georeason.geosolver.search.rules import GREEDY, MENDED, RULES, judge_all
from georeason.geosolver.tasks.outcomes import is_correct, outcome
from georeason.geosolver.tasks.problems import BOX_TASKS, Reply
from georeason.geosolver.tasks.traces import read_reply
from georeason.geosolver.verifiers import Scorer, Verifier, scorer_of
from georeason.grounding.matches import WindowPrediction
from georeason.grounding.results import Question
from georeason.grounding.search import Search, task_of
from georeason.pipeline.evaluation import Askers
from georeason.support.batching import batches
from georeason.support.errors import InputError

MAX_QUERY_TOKENS = 4096  # memory grows with the square of a query's length


class WindowInput(NamedTuple):
    image: Path  # a file with the window's pixels, since models take their images by path
    window: Box
    question: Question
    strict: bool = False  # read the answer as an evaluation does, and leave its boxes as they are
    earlier_images: tuple[Path, ...] = ()

    @property
    def lenient(self) -> bool:
        return self.question.points and not self.strict

    @property
    def example(self) -> Example:
        asked = self.question.model_dump(include={"query", "task", "verbatim"})
        return Example(id="", image=self.image, earlier_images=self.earlier_images, split="test", entities=[], **asked)


class WindowPredictor:
    def __init__(self, policy: Policy, search: Search | None = None, verifier: Verifier | None = None) -> None:
        self.askers, self.search, self.verifier = Askers(policy), search or Search(), verifier

    def __call__(self, inputs: Sequence[WindowInput]) -> list[WindowPrediction]:
        predictions: dict[int, WindowPrediction] = {}
        for policy, examples in self.askers.share([window.example for window in inputs]):
            longest = max(_tokens(policy, query) for query in {example.query for example in examples.values()})
            room = 1 + longest // policy.max_new_tokens  # a long query takes the memory of further answers
            pairs = [(inputs[place], example) for place, example in examples.items()]
            found = policy.in_batches(pairs, self.search.budget * room, partial(self._predict, policy))
            predictions.update(zip(examples, found, strict=True))
        return [predictions[place] for place in range(len(inputs))]

    def _predict(self, policy: Policy, pairs: Sequence[tuple[WindowInput, Example]]) -> list[WindowPrediction]:
        search, budget = self.search, self.search.budget
        inputs = [window for window, _ in pairs for _ in range(budget)]
        asked: list[Any] = [example for _, example in pairs for _ in range(budget)]
        seeds = [None, *range(1, budget)] * len(pairs)  # the first is greedy
        sampling = Sampling(policy.max_new_tokens, search.temperature if budget > 1 else 1.0)
        traces = grow(policy.backbone, policy.ask(asked), sampling, seeds)
        said = [policy.prediction(e, t, window.lenient) for window, e, t in zip(inputs, asked, traces, strict=True)]
        sizes = [trace.leaf.tree.view.size for trace in traces]
        # A verifier's boxes are in the window's own pixels, so the rules read the answers in those too.
        own = [window._replace(window=whole(size)) for window, size in zip(inputs, sizes, strict=True)]
        replies = list(map(reply_of, (window.question for window in inputs), map(_placed, own, said, sizes)))
        scorer = scorer_of(self.verifier, policy) if self.verifier else None
        judged = judge_all(scorer, asked, traces, replies, search.score)
        parts = zip(*(batches(each, budget) for each in (traces, said, judged)), strict=True)
        questions = [
            Samples(e, task_of(window.question), *part) for (window, e), part in zip(pairs, parts, strict=True)
        ]
        chosen, answers = zip(*self._chosen(scorer, questions), strict=True)
        if budget == 1:
            trust = [j.score if scorer else math.exp(fmean(t.logprobs)) for j, t in zip(judged, traces, strict=True)]
        else:
            trust = list(map(_agreeing, questions, answers))
        return list(map(_placed, inputs[::budget], chosen, sizes[::budget], trust))

    def _chosen(self, scorer: Scorer | None, questions: Sequence[Samples]) -> list[tuple[Prediction, Reply | None]]:
        """A rule says "not here" if most of the answers do."""
        chosen, mending = list[tuple[Prediction, Reply | None]](), dict[int, Samples]()
        for row, (question, task, traces, said, judged) in enumerate(questions):
            (rule, budget), replies = self.search.rules.get(task, (GREEDY, 1)), [trace.reply for trace in judged]
            refused = rule != GREEDY and 2 * replies[:budget].count(None) > budget
            best = replies.index(None) if refused else RULES[rule](task, judged[:budget])
            chosen.append((said[best], replies[best]))
            if rule == MENDED and not refused:
                mending[row] = Samples(question, task, traces[:budget], said[:budget], judged[:budget])
        for row, answer in zip(mending, mend(scorer, list(mending.values())) if mending else (), strict=True):
            chosen[row] = answer.said, read_reply(questions[row].task, answer.said) or chosen[row][1]
        return chosen


def _agreeing(samples: Samples, chosen: Reply | None) -> float:
    """A search's confidence: the share of its answers that agree."""
    task = samples.task
    return fmean(is_correct(task, outcome(task, trace.reply, [chosen])) for trace in samples.judged) if chosen else 0.0


def _placed(window: WindowInput, said: Prediction, size: tuple[int, int], confidence: float = 0) -> WindowPrediction:
    entities = remap_entities(said.entities, whole(size), window.window)
    entities = _tidied(entities, window.window) if window.lenient else entities
    prediction = WindowPrediction(window.window, entities, confidence, said.completion)
    return prediction if entities or reply_of(window.question, prediction) else replace(prediction, confidence=0.0)


def reply_of(question: Question, prediction: WindowPrediction) -> Reply | None:
    """None without an answer of the task's kind. Words need no tags, unless they are being scored."""
    task, words = task_of(question), after_reasoning(prediction.completion).strip()
    reply = read_reply(task, Prediction(id="", entities=prediction.entities, completion=prediction.completion))
    untagged = task not in BOX_TASKS and not question.labelled and words and not any(tag in words for tag in TAGS)
    return reply or (Reply(text=words) if untagged else None)


def _tokens(policy: Policy, query: str) -> int:
    if (count := len(policy.backbone.encode_text(query))) > MAX_QUERY_TOKENS:
        raise InputError(f"The query {query[:40]!r}... has {count:,} tokens, over {MAX_QUERY_TOKENS:,}. Shorten it.")
    return count


def _tidied(entities: Sequence[Entity], window: Box) -> list[Entity]:
    """One subject, then the objects from left to right, all clipped to the window. Without a subject, nothing."""
    subjects, objects = (
        [box for said in boxes_of(entities, role) if is_valid(box := intersection(said, window))]
        for role in ("subject", "object")
    )
    if not subjects:
        return []
    return [Entity(role="subject", box=subjects[0]), *(Entity(role="object", box=box) for box in sorted(set(objects)))]
