"""The five annotation steps, run with a profile's settings. Each is computed when it is first read."""

import random
from functools import cached_property
from pathlib import Path
from typing import Any

from georeason.data.answers import Entity
from georeason.data.examples import Example
from georeason.data.notes import Notes
from georeason.data.readers.folders import find_files
from georeason.data.readers.releases import ME_RSRG
from georeason.data.readers.rsvg import GROUNDING
from georeason.demo.practice import write_practice_sets
from georeason.ear.annotation.assistants import Assistant, LocalModel, RemoteModel
from georeason.ear.annotation.boxing import join_labels, propose
from georeason.ear.annotation.candidates import Candidate
from georeason.ear.annotation.collecting import Collection, collect, source_folders
from georeason.ear.annotation.reasoning import write_reasoning
from georeason.ear.annotation.reviews import Reviews
from georeason.ear.annotation.selecting import select
from georeason.pipeline.sources import uses
from georeason.runs.content import files_content, model_content
from georeason.settings.combined import Settings
from georeason.settings.configs import DataConfig, SourceConfig


def has_sources(config: SourceConfig) -> bool:
    """ME-RSRG's folder has the same names inside it."""
    found = config.data and source_folders(Path(config.data)).keys() & GROUNDING.keys()
    return bool(found) and not uses(config, ME_RSRG)


class AnnotationSteps:
    """On the sets in the folder `data`. If `data` is anything else, on generated practice sets, and with no model."""

    def __init__(self, settings: Settings) -> None:
        self.config, self.practice, self.notes = DataConfig.of(settings), not has_sources(settings), Notes()
        self.folder = settings.folder / ("practice" if self.practice else "production")
        self.root = write_practice_sets(self.folder / "sets") if self.practice else Path(settings.data)
        self.reviews = Reviews(self.folder / "reviews")

    @cached_property
    def collected(self) -> Collection:
        _ = self._content  # of the files as they are read now
        return collect(self.root, self.notes)

    @cached_property
    def selected(self) -> list[Candidate]:
        return select(self.collected.examples, self.notes, self._assistant("select"))

    @cached_property
    def boxed(self) -> list[Candidate]:
        partial = {name.strip() for name in self.config.partial_classes.split(",")}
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
        chosen = train[: round(self.config.reasoning_share * len(train))]
        thoughts = write_reasoning(chosen, notes, self._assistant("reason"))
        self.__dict__.pop("_model", None)  # training needs its memory
        return [_example(candidate, *thoughts.get(candidate.example.id, (None, None))) for candidate in kept], notes

    def inputs(self) -> dict[str, Any]:
        """All that the examples depend on."""
        return self.config.model_dump(mode="json") | self._content | {"reviews": self.reviews.fingerprint()}

    @cached_property
    def _content(self) -> dict[str, Any]:
        files = (file for folder in source_folders(self.root).values() for file in find_files(folder, ""))
        local = self.config.assistant and not self.config.assistant_url and not self.practice
        model = model_content(self.config.assistant) if local else None
        return {"sets": files_content(files), "assistant_model": model}

    def _admit(self, candidate: Candidate, notes: Notes) -> Candidate | None:
        reviewed, example = self.reviews.after(candidate), candidate.example
        if not reviewed:
            notes.drop("it was rejected in review", example.id)
        elif not reviewed.origin:
            notes.drop("an object has no box yet", example.id)
        elif reviewed.origin == "model" and not (self.config.use_proposals and example.split == "train"):
            notes.drop("a model's box has not been reviewed", example.id)
        else:
            return reviewed
        return None

    def _assistant(self, step: str) -> Assistant | None:
        wanted = self.config.assistant and not self.practice and step in self.config.assistant_steps.split(",")
        return self._model if wanted else None

    @cached_property
    def _model(self) -> Assistant:
        config, cache = self.config, self.folder / "replies"
        if config.assistant_url:
            return RemoteModel(config.assistant, config.assistant_url, cache)
        content = self._content["assistant_model"]
        return LocalModel(config.assistant, config.assistant_image_tokens, cache, content=content)


def _example(candidate: Candidate, think: str | None, author: str | None) -> Example:
    objects = [Entity(role="object", box=label.box) for label in candidate.objects]
    answer = {"entities": [*candidate.example.entities, *objects], "relation": candidate.relation, "think": think}
    return candidate.example.model_copy(update=answer | {"objects_from": candidate.origin, "think_from": author})
