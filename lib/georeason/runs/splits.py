"""The examples that a stage reads, by split, with the fingerprint that goes into its identity."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Self

from georeason.data.examples import E, Example, check_images, fingerprint, images_of, rendered, rendering_of
from georeason.data.stretch import Rendering
from georeason.settings.combined import Settings
from georeason.settings.configs import Machine
from georeason.settings.loading import exported_inputs
from georeason.support.errors import InputError
from georeason.support.files import digest, file_digest


@dataclass(frozen=True)
class Splits(Generic[E]):
    path: Path
    train: list[E]
    val: list[E]
    test: list[E]
    fingerprint: str
    rendering: Rendering = field(default_factory=dict)  # how its rasters became the pictures that the examples name
    as_read: tuple[E, ...] = field(default=(), repr=False)  # these two tell whether `fingerprint` still holds
    images: str = field(default="", repr=False)

    @classmethod
    def of(cls, path: Path, examples: Sequence[E], settings: Settings) -> Self:
        """Checked. An export that serves as the backbone goes on seeing rasters as it has."""
        check_images(examples, path)
        stored = exported_inputs(settings.checkpoint).get("rendering")
        return cls.shown(path, examples, rendering_of(examples, settings.bands, settings.nodata, stored), settings)

    @classmethod
    def shown(cls, path: Path, examples: Sequence[E], rendering: Rendering, machine: Machine) -> Self:
        shown = rendered(examples, rendering, machine.folder / "rendered")
        train, val, test = ([e for e in shown if e.split == split] for split in ("train", "val", "test"))
        as_read = (*train, *val, *test)
        return cls(path, train, val, test, fingerprint(examples), rendering, as_read, _images_digest(as_read))

    @property
    def inputs(self) -> dict[str, Any]:
        """For the identity of a run on these examples, which the user may have changed since they were read."""
        now = (*self.train, *self.val, *self.test)
        data = fingerprint(now) if self.as_read and now != self.as_read else self.fingerprint
        return {"data": data} | ({"rendering": self.rendering} if self.rendering else {})

    def check_unchanged(self) -> None:
        if self.as_read and _images_digest(self.as_read) != self.images:
            raise InputError(
                f"The images of {self.path} have changed or moved since it was read. "
                "Read it again: in a notebook, run the cells from the top."
            )


def _images_digest(examples: Sequence[Example]) -> str:
    return digest([image.is_file() and file_digest(image) for image in images_of(examples)])


class Data(Splits[Example]):
    @property
    def with_reasoning(self) -> list[Example]:
        return [example for example in self.train if example.think is not None]
