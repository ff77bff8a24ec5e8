"""The five production steps, run with a profile's settings. Each is computed when it is first read."""

import random
from functools import cached_property
from pathlib import Path
from typing import Any

from georeason.answers import Entity
from georeason.data.examples import Example
from georeason.data.notes import Notes
from georeason.data.readers import GROUNDING
from georeason.data.readers.folders import find_files
from georeason.files import digest
from georeason.production.assistants import Assistant, LocalModel, RemoteModel
from georeason.production.boxing import join_labels, propose
from georeason.production.candidates import Candidate
from georeason.production.collecting import Collection, collect, source_folders
from georeason.production.practice import write_practice_sets
from georeason.production.reasoning import write_reasoning
from georeason.production.reviews import Reviews
from georeason.production.selecting import select
from georeason.settings import Settings


def has_sources(settings: Settings) -> bool:
    return bool(settings.data and source_folders(Path(settings.data)).keys() & GROUNDING.keys())


class ProductionLine:
    """On the sets in the folder `data`. If `data` is anything else, on generated practice sets, and with no model."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.practice, self.notes = settings, not has_sources(settings), Notes()
        self.folder = settings.folder / ("practice" if self.practice else "production")
        self.root = write_practice_sets(self.folder / "sets") if self.practice else Path(settings.data)
        self.reviews = Reviews(self.folder / "reviews")

    @cached_property
    def collected(self) -> Collection:
        return collect(self.root, self.notes)

    @cached_property
    def selected(self) -> list[Candidate]:
        return select(self.collected.examples, self.notes, self._assistant("select"))

    @cached_property
    def boxed(self) -> list[Candidate]:
        partial = {name.strip() for name in self.settings.partial_classes.split(",")}
        joined = [join_labels(candidate, self.collected.detections, partial) for candidate in self.selected]
        assistant = self._assistant("propose")
        return propose(joined, assistant, self.notes) if assistant else joined

    def finish(self) -> tuple[list[Example], Notes]:
        """The examples as the reviews stand now, and the account of all five steps."""
        candidates, notes = self.boxed, Notes(self.notes)
        kept = [reviewed for candidate in candidates if (reviewed := self._admit(candidate, notes))]
        train = [candidate for candidate in kept if candidate.example.split == "train"]
        # Each id draws its own rank, so a new review changes few of the chosen, and few replies are asked again.
        train.sort(key=lambda candidate: random.Random(candidate.example.id).random())
        chosen = train[: round(self.settings.reasoning_share * len(train))]
        thoughts = write_reasoning(chosen, notes, self._assistant("reason"))
        self.__dict__.pop("_model", None)  # training needs its memory
        return [_example(candidate, *thoughts.get(candidate.example.id, (None, None))) for candidate in kept], notes

    def inputs(self) -> dict[str, Any]:
        """All that the examples depend on. Files count by size and time: hashing them is most of step 1."""
        files = [file for folder in source_folders(self.root).values() for file in find_files(folder, "")]
        listing = digest([(str(file), (status := file.stat()).st_size, status.st_mtime_ns) for file in files])
        own = self.settings.named(
            "data", "reasoning_share", "partial_classes", "use_proposals", "assistant", "assistant_"
        )
        return own | {"files": listing, "reviews": self.reviews.fingerprint()}

    def _admit(self, candidate: Candidate, notes: Notes) -> Candidate | None:
        reviewed, example = self.reviews.after(candidate), candidate.example
        if not reviewed:
            notes.drop("it was rejected in review", example.id)
        elif not reviewed.origin:
            notes.drop("an object has no box yet", example.id)
        elif reviewed.origin == "model" and not (self.settings.use_proposals and example.split == "train"):
            notes.drop("a model's box has not been reviewed", example.id)
        else:
            return reviewed
        return None

    def _assistant(self, step: str) -> Assistant | None:
        wanted = self.settings.assistant and not self.practice and step in self.settings.assistant_steps.split(",")
        return self._model if wanted else None

    @cached_property
    def _model(self) -> Assistant:
        settings, cache = self.settings, self.folder / "replies"
        if settings.assistant_url:
            return RemoteModel(settings.assistant, settings.assistant_url, cache)
        return LocalModel(settings.assistant, settings.assistant_image_tokens, cache)


def _example(candidate: Candidate, think: str | None, author: str | None) -> Example:
    objects = [Entity(role="object", box=label.box) for label in candidate.objects]
    relations = {link.relation for link in candidate.parse.links}
    return candidate.example.model_copy(
        update={
            "entities": [*candidate.example.entities, *objects],
            "relation": relations.pop() if len(relations) == 1 else "several",
            "think": think,
            "objects_from": candidate.origin,
            "think_from": author,
        }
    )
