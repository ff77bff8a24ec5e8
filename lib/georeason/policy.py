"""A backbone asked to ground entities: examples become token trees, and completions become boxes."""

from collections.abc import Sequence
from pathlib import Path

from georeason.answers import INSTRUCTION, Entity, parse_answer, remap_entities, write_answer
from georeason.backbones import Backbone, View
from georeason.data.examples import Example, Prediction, by_image
from georeason.engine import Branch, Node, Sampling, Tree, VisionCache, grow
from georeason.errors import InputError
from georeason.progress import Progress

MAX_ROWS = 256  # examples decoded together, whatever the token budget allows


class Policy:
    def __init__(
        self,
        backbone: Backbone,
        max_new_tokens: int,
        instruction: str = INSTRUCTION,
        token_budget: int = 4096,
        cache_folder: Path | None = None,
        query_prefix: str = "",
    ) -> None:
        self.backbone, self.max_new_tokens, self.token_budget = backbone, max_new_tokens, token_budget
        self.instruction = instruction.replace("{frame}", str(backbone.frame))
        self.vision = VisionCache(backbone, cache_folder)
        self.lead, self._before_query, self._after_query = backbone.template(self.instruction)
        self._before_query += query_prefix
        # Some chat templates open the reasoning for the model.
        ending = self._after_query
        self.opened = ending[ending.rindex("<think>") :] if ending.rstrip().endswith("<think>") else ""

    def question(self, query: str) -> list[int]:
        return self.backbone.after_image(self._before_query, query, self._after_query)

    def wording(self, example: Example) -> str:
        return example.query

    def ask(self, examples: Sequence[Example]) -> list[Node]:
        """The node at which each example's answer begins. Questions about one image share a tree."""
        paths = list(dict.fromkeys(example.image for example in examples))
        trees = {path: Tree(self.lead, view) for path, view in zip(paths, self.vision.views(paths), strict=True)}
        return [trees[example.image].root.extend(self.question(self.wording(example))).leaf for example in examples]

    def ask_apart(self, examples: Sequence[Example]) -> list[Node]:
        """A tree for each, for work that grows far more tokens than the image has: rows read their whole tree."""
        views = self.vision.views([example.image for example in examples])
        questions = (self.question(self.wording(example)) for example in examples)
        return [Tree(self.lead, view).root.extend(ids).leaf for view, ids in zip(views, questions, strict=True)]

    def in_frame(self, entities: Sequence[Entity], view: View) -> list[Entity]:
        return remap_entities(entities, self.backbone.canvas(view.size), self.backbone.frame.bounds(view.resized))

    def in_pixels(self, entities: Sequence[Entity], view: View) -> list[Entity]:
        return remap_entities(entities, self.backbone.frame.bounds(view.resized), self.backbone.canvas(view.size))

    def answers_in_pixels(self, answers: Sequence[Sequence[Entity]], images: Sequence[Path]) -> list[list[Entity]]:
        return list(map(self.in_pixels, answers, self.vision.views(images)))

    def answer_tokens(self, entities: Sequence[Entity], think: str) -> list[int]:
        """A whole answer to learn from, given entities in the model's frame."""
        frame = self.backbone.frame
        rounded = [Entity(role=entity["role"], box=frame.snap(entity["box"])) for entity in entities]
        opening, after = write_answer(rounded, "\0", frame.number_format).split("\0")
        tokens = self.backbone.encode_around("" if self.opened else opening, think, after)
        return [*tokens, self.backbone.stop_tokens[0]]

    def teach(self, examples: Sequence[Example]) -> list[Branch]:
        """Each example's true answer, as a branch below its question."""
        return [
            start.extend(self.answer_tokens(self.in_frame(example.entities, start.tree.view), example.think or ""))
            for example, start in zip(examples, self.ask(examples), strict=True)
        ]

    def completion(self, branch: Branch) -> str:
        return self.opened + self.backbone.decode(branch.tokens)

    def parses(self, completion: str) -> bool:
        return parse_answer(completion).parsed

    def prediction(self, example: Example, branch: Branch) -> Prediction:
        """The branch's answer, in pixels of the original image."""
        completion = self.completion(branch)
        in_pixels = self.in_pixels(parse_answer(completion).entities, branch.leaf.tree.view)
        return Prediction(id=example.id, entities=in_pixels, completion=completion)

    def questions_at_once(self, answers: int) -> int:
        """How many fit in memory with this many answers each. Without gradients, a token needs a small part of it."""
        each = self.backbone.image_tokens + answers * self.max_new_tokens
        return min(MAX_ROWS, max(1, 8 * self.token_budget // each))

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        """Greedy answers."""
        ordered = [example for group in by_image(examples) for example in group]
        rows = self.questions_at_once(1)
        progress, found = Progress("Predicting", len(ordered)), dict[str, Prediction]()
        for first in range(0, len(ordered), rows):
            batch = ordered[first : first + rows]
            rollouts = grow(self.backbone, self.ask(batch), Sampling(self.max_new_tokens))
            found |= {e.id: self.prediction(e, rollout) for e, rollout in zip(batch, rollouts, strict=True)}
            progress.show(len(found))
        return [found[example.id] for example in examples]

    def check_lengths(self, examples: Sequence[Example], limit: int, taught: bool) -> None:
        """Name any example that might not fit, with its true answer or with the longest sampled one."""
        largest = self.backbone.frame.extent or 1000
        for example in examples:
            prompt = len(self.lead) + self.backbone.image_tokens + len(self.question(self.wording(example)))
            widest = [
                Entity(role=e["role"], box=(largest - 1, largest - 1, largest, largest)) for e in example.entities
            ]
            answer = len(self.answer_tokens(widest, example.think or "")) if taught else self.max_new_tokens
            if prompt + answer > limit or answer > self.max_new_tokens:
                raise InputError(
                    f"Example {example.id!r} needs {prompt} prompt and {answer} answer tokens, but the limits are "
                    f"{limit} in all and {self.max_new_tokens} for the answer. Nothing is ever cut: shorten it, "
                    "lower image_tokens, or raise sft_max_length, grpo_max_length or max_new_tokens."
                )
