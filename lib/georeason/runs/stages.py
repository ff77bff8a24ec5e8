"""A stage: reused when it has finished with the same identity, resumed when it has not, and else done anew."""

import gc
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar
from uuid import uuid4

from georeason.runs.claims import Identity, claim, in_use
from georeason.runs.folders import FINISHED, Run
from georeason.runs.opened import noting_opened_files
from georeason.runs.reach import Reached, reach
from georeason.settings.combined import Settings
from georeason.settings.configs import Config, Machine
from georeason.support import distributed
from georeason.support.files import explaining_a_full_disk, held

if TYPE_CHECKING:
    from georeason.runs.splits import Splits
    from georeason.train.method import Method

C = TypeVar("C", bound=Config)
LONG_FROM = 1000  # training examples; a shorter stage would not win back the half second of a full collection
_seen: set[Path] = set()  # stages ask for those before them again and again; reuse is said once


@dataclass(frozen=True)
class Stage(Generic[C]):
    """Every field but the folder is part of the identity, and `work` is given nothing else that changes a result."""

    folder: Path
    config: C
    work: Callable[..., None]  # given the run, `config`, the `Machine` and any `method`; its code counts
    inputs: Mapping[str, Any] = field(default_factory=dict)  # the model's description, and the content of files
    data: "Splits[Any] | None" = None
    after: Mapping[str, Run | None] = field(default_factory=dict)  # the runs that it reads
    method: "Method | None" = None
    # Builds the paper's method, which `config` describes. If `method` equals that, only their code counts.
    standard: "Callable[[], Method] | None" = None

    @cached_property
    def identity(self) -> Identity:
        inputs = {**self.config.model_dump(mode="json"), **self.inputs, **(self.data.inputs if self.data else {})}
        inputs |= {name: run and run.key for name, run in self.after.items()}
        if self.method:
            inputs |= self.method.inputs()
        if self.method and (parts := self._reached.callables):
            inputs |= {"rewards": parts[: len(self.method.rewards)], "method_parts": parts[len(self.method.rewards) :]}
        if self._reached.unknown:
            inputs["no_fingerprint"] = uuid4().hex  # so that it equals no other run
        return Identity(inputs, self._reached.code)

    @property
    def done(self) -> bool:
        return Run(self.folder).finished and self.identity.is_that_of(Run(self.folder))

    def run(self, settings: Settings) -> Run:
        if unknown := self._reached.unknown:
            print(
                f"The method reaches {', '.join(unknown)}, which has no fingerprint. So {self.folder} cannot be reused "
                "or resumed. An object can leave such a part out with __getstate__."
            )
        with stage(self.folder, self.identity, settings, self._reads) as run:
            if not run.finished:
                if self.data:
                    self.data.check_unchanged()
                method = [self.method] if self.method else []
                frozen = _old_objects_frozen() if self.data and len(self.data.train) >= LONG_FROM else nullcontext()
                images = (image for example in self.data.train for image in example.all_images) if self.data else ()
                with (
                    noting_opened_files(run, images) if self._reached.callables else nullcontext(),
                    frozen,
                ):
                    self.work(run, self.config, Machine.of(settings), *method)
        return run

    @cached_property
    def _reached(self) -> Reached:
        work, parts = [self.work, self.data.train if self.data else ()], self.method.parts if self.method else ()
        if self.standard and self.method == self.standard():
            return reach([*work, self.standard, *parts])
        return reach(work, parts)

    def _reads(self) -> Iterator[Path]:
        yield from (run.folder for run in self.after.values() if run)
        if self.data:
            examples = (*self.data.train, *self.data.val, *self.data.test)
            folders = {self.data.path.parent, *(example.image.parent for example in examples)}
            yield from {place for folder in folders for place in (folder, *folder.parents) if Run(place).begun}


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """Trees are many small objects, so Python collects often, and would each time walk all modules and examples."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def runs_so_far() -> list[Run]:
    """Those that this process has made or reused."""
    return list(map(Run, sorted(_seen)))


@contextmanager
def stage(
    folder: Path, identity: Identity, settings: Settings, reads: Callable[[], Iterable[Path]] = tuple
) -> Iterator[Run]:
    """Hold `folder`, and the runs that it `reads`. The block does the work unless the run is `finished`."""
    run, locks = Run(folder), ExitStack()

    def begin() -> bool:
        """Whether there is work to do. Any number of processes may read a finished run."""
        if not (run.finished and identity.is_that_of(run)):
            locks.enter_context(held(folder, "OUT"))
            claim(run, identity, settings)
        if not run.finished:
            locks.enter_context(in_use(reads()))
        return not run.finished

    def end() -> None:
        if working:
            (folder / FINISHED).touch()
        if run.finished:
            shutil.rmtree(folder / "checkpoints", ignore_errors=True)

    with locks, explaining_a_full_disk(folder):
        working = distributed.on_main_process(begin)
        if not working and folder not in _seen:
            print(f"Reusing {folder}")
        _seen.add(folder)
        yield run
        distributed.on_main_process(end)
