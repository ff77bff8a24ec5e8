"""A backbone asked to ground entities: examples become token trees, and completions become boxes."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

from georeason.backbones import Backbone, View
from georeason.data.answers import INSTRUCTION, Entity, parse_answer, parse_leniently, remap_entities, write_answer
from georeason.data.examples import Example, Prediction, by_image
from georeason.engine import Branch, Node, Sampling, Tree, VisionCache, grow, tokens_that_fit
from georeason.engine.pool import slot_bytes
from georeason.kernels.fused import kept_values
from georeason.support import distributed
from georeason.support.errors import InputError
from georeason.support.progress import Progress

T = TypeVar("T")
R = TypeVar("R")
TOKEN_BUDGET = 4096  # of a micro-batch. Batches without gradients grow and shrink with it
CPU_BYTES = 2**27  # of a micro-batch's activations
CPU_CACHE_BYTES = 2**29  # of a small model's keys and values; in small batches, its time would go to Python
MAX_ROWS = 256  # examples decoded together, whatever the token budget allows


class Policy:
    def __init__(
        self,
        backbone: Backbone,
        max_new_tokens: int,
        instruction: str = INSTRUCTION,
        token_budget: int = TOKEN_BUDGET,
        cache_folder: Path | None = None,
        query_prefix: str = "",
    ) -> None:
        self.backbone, self.max_new_tokens, self.token_budget = backbone, max_new_tokens, token_budget
        self.instruction = instruction.replace("{frame}", str(backbone.frame))
        self.description: Mapping[str, Any] = {}  # as a run records it, if it was opened from one
        self.vision = VisionCache(backbone, cache_folder)
        self.flat_boxes = "[x1" in self.instruction  # answers are taught in the spelling that the instruction shows
        # An instruction that holds {query} stands after the image, around the query. Any other stands before the image.
        before, around, after = self.instruction.partition("{query}")
        self._before_image, before = ("", before) if around else (before, "")
        self._around_query = before + query_prefix, after
        self.prefix, between, ending = backbone.template(self._before_image)
        self._before_query, self._after_query = between + before + query_prefix, after + ending
        # Some chat templates open the reasoning for the model.
        self.opened = ending[ending.rindex("<think>") :] if ending.rstrip().endswith("<think>") else ""

    def conversation(self, query: str, images: int = 1) -> list[dict[str, Any]]:
        """What the model is asked, as chat messages for other tools."""
        return self.backbone.conversation(self._before_image, query.join(self._around_query), images)

    def prompt(self, query: str, images: int = 1) -> str:
        """The same, as the text that the chat template makes of it."""
        return self.backbone.prompt(self._before_image, query.join(self._around_query), images)

    def question(self, query: str) -> list[int]:
        return self.backbone.after_image(self._before_query, query, self._after_query)

    def wording(self, example: Example) -> str:
        return example.query

    def ask(self, examples: Sequence[Example]) -> list[Node]:
        """The node at which each example's answer begins. Questions about one image share a tree."""
        shown = list(dict.fromkeys(example.all_images for example in examples))
        trees = dict(zip(shown, (Tree(self.prefix, view) for view in self.vision.joined_views(shown)), strict=True))
        return [trees[e.all_images].root.extend(self.question(self.wording(e))).leaf for e in examples]

    def ask_apart(self, examples: Sequence[Example]) -> list[Node]:
        """A tree for each, so that no two share a node, and batches of whole trees stay even."""
        views = self.vision.joined_views([example.all_images for example in examples])
        questions = (self.question(self.wording(example)) for example in examples)
        return [Tree(self.prefix, view).root.extend(ids).leaf for view, ids in zip(views, questions, strict=True)]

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
        opening, after = write_answer(rounded, "\0", frame.number_format, self.flat_boxes).split("\0")
        return self.backbone.ended(self.backbone.encode_around("" if self.opened else opening, think, after))

    def targets(self, examples: Sequence[Example]) -> list[Branch]:
        """Each example's true answer, as a branch below its question."""
        return [
            start.extend(self.answer_tokens(self.in_frame(example.entities, start.tree.view), example.think or ""))
            for example, start in zip(examples, self.ask(examples), strict=True)
        ]

    def completion(self, branch: Branch) -> str:
        return self.opened + self.backbone.decode(branch.tokens)

    def parses(self, completion: str) -> bool:
        return parse_answer(completion).parsed

    def prediction(self, example: Example, branch: Branch, lenient: bool = False) -> Prediction:
        """The branch's answer, in pixels of the original image."""
        completion = self.completion(branch)
        answer = parse_leniently(completion) if lenient else parse_answer(completion)
        in_pixels = self.in_pixels(answer.entities, branch.leaf.tree.view)
        return Prediction(id=example.id, entities=in_pixels, completion=completion)

    def read_leniently(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> list[Prediction]:
        """This model's predictions, with the boxes that `parse_leniently` finds in them. Nothing is decoded again."""
        images = {example.id: example.image for example in examples}

        def reread(prediction: Prediction) -> Prediction:
            entities = parse_leniently(prediction.completion).entities
            if entities == parse_answer(prediction.completion).entities:
                return prediction
            [in_pixels] = self.answers_in_pixels([entities], [images[prediction.id]])
            return prediction.model_copy(update={"entities": in_pixels})

        return list(map(reread, predictions))

    @property
    def micro_batch_tokens(self) -> int:
        """On a CPU, a wide model is no faster in large micro-batches, and only takes more memory."""
        text = self.backbone.model.config.text_config
        each = 4 * text.num_hidden_layers * kept_values(self.backbone)
        fitting = TOKEN_BUDGET if self.backbone.head.weight.is_cuda else min(TOKEN_BUDGET, CPU_BYTES // each)
        return fitting * self.token_budget // TOKEN_BUDGET

    def questions_at_once(self, answers: int) -> int:
        """How many fit in memory with this many answers each. Without gradients, a token needs a small part of it."""
        each = self.backbone.image_tokens + answers * self.max_new_tokens
        on_cpu = max(8 * TOKEN_BUDGET, CPU_CACHE_BYTES // slot_bytes(self.backbone))
        room = tokens_that_fit(self.backbone) if self.backbone.head.weight.is_cuda else on_cpu
        return min(MAX_ROWS, max(1, room * self.token_budget // TOKEN_BUDGET // each))

    def within_memory(self, work: Callable[[], T]) -> T:
        """Do work whose batches follow `token_budget`. If memory runs out, halve that and start it again."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not should_reduce_batch_size(error):
                    raise
            clear_device_cache(garbage_collection=True)
            if 8 * self.token_budget <= self.backbone.image_tokens:
                raise InputError(
                    "One image and its answers do not fit in memory. Set activation_checkpointing=true, or lower "
                    "image_tokens, max_new_tokens, grpo_generations, tree_chains or search_budget."
                )
            self.token_budget //= 2
            print(f"Out of memory. Going on with token_budget={self.token_budget}.", flush=True)

    def in_batches(self, items: Sequence[T], answers: int, work: Callable[[Sequence[T]], list[R]]) -> list[R]:
        """All results of `work`, on as many questions at a time as fit with this many answers each."""
        budget, results, done = self.token_budget, list[R](), 0

        def next_batch() -> int:
            results.extend(work(batch := items[done : done + self.questions_at_once(answers)]))
            return len(batch)

        try:
            while done < len(items):
                done += self.within_memory(next_batch)
        finally:
            self.token_budget = budget  # what did not fit here says nothing about training
        return results

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        """Greedy answers."""
        share = [example for group in distributed.share(by_image(examples)) for example in group]
        progress = Progress("Predicting", len(share))

        def answer(batch: Sequence[Example]) -> list[Prediction]:
            rollouts = grow(self.backbone, self.ask(batch), Sampling(self.max_new_tokens))
            progress.advance(len(batch))
            return list(map(self.prediction, batch, rollouts))

        # A long query takes the memory of further answers. A token is about four characters.
        room = 1 + max((len(example.query) for example in share), default=0) // (4 * self.max_new_tokens)
        earlier = max((len(example.earlier_images) for example in share), default=0)
        room += earlier * self.backbone.image_tokens // self.max_new_tokens  # and so do further images
        found = {prediction.id: prediction for prediction in distributed.gathered(self.in_batches(share, room, answer))}
        return [found[example.id] for example in examples]

    def prompt_length(self, example: Example) -> int:
        """In tokens, if each image takes the most that it may."""
        earlier = sum(self.backbone.image_tokens + len(self.backbone.between_images) for _ in example.earlier_images)
        return len(self.prefix) + earlier + self.backbone.image_tokens + len(self.question(self.wording(example)))

    def check_lengths(self, examples: Sequence[Example], limit: int, taught: bool) -> None:
        """Name any example that might not fit, with its true answer or with the longest sampled one."""
        largest = self.backbone.frame.extent or 1000
        for example in examples:
            prompt = self.prompt_length(example)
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
