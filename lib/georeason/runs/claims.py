"""Which run may stand for a stage, and what becomes of the others. None is ever deleted."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout

from georeason.runs.folders import FORMAT, MADE_MODELS, RECORD, SUPERSEDED, Run, differing, differing_inputs
from georeason.runs.opened import as_they_are_now
from georeason.runs.reach import FILE
from georeason.settings import Settings
from georeason.support.errors import InputError
from georeason.support.files import digest, write_json

LIBRARIES = ("georeason", "torch", "transformers", "trl", "peft", "accelerate")
ALL = "all"
NAMED = 6  # changes that a message lists


@dataclass(frozen=True)
class Identity:
    """All that decides a stage's result. The user chooses the inputs; the code may change without their knowing."""

    inputs: dict[str, Any]
    code: dict[str, str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "inputs", json.loads(json.dumps(self.inputs, default=str)))  # as a record holds them

    def is_that_of(self, run: Run) -> bool:
        recorded = run.begun and run.code is not None
        return recorded and not differing_inputs(run.inputs, self.inputs) and not self.other_code(run)

    def other_code(self, run: Run) -> list[str]:
        """Those that both have come first. A file that did not exist before the run was written by it."""
        stored = run.code or {}
        now = self.code | as_they_are_now(stored)
        names = [name for name in differing(stored, now) if name in stored or not name.startswith(FILE)]
        return sorted(names, key=lambda name: name not in stored or name not in now)

    def other_inputs(self, run: Run, settings: Settings) -> list[str]:
        """A run of version 0.4 has fewer inputs, and is compared by those that it has and by its settings."""
        if run.code is not None:
            return differing_inputs(run.inputs, self.inputs)
        stored, now = dict(run.inputs), dict(self.inputs)
        for inputs in (stored, now):  # their fingerprints are made in another way now
            inputs["rewards"] = len(inputs.get("rewards", ()))
        chosen = settings.model_dump(mode="json")
        for name in now.keys() & chosen.keys() - stored.keys():
            if now[name] == chosen[name]:
                stored[name] = run.record["settings"].get(name, now[name])
        stored.setdefault("rendering", {})
        return sorted(name for name in stored.keys() & now.keys() if stored[name] != now[name])


def claim(run: Run, identity: Identity, settings: Settings) -> None:
    """Leave in the run's folder a run of this identity: the one there, an earlier one, a twin, or a new one."""
    if not run.begun and any(not path.name.startswith(".") for path in run.folder.glob("*")):
        raise InputError(f"{run.folder} holds files that georeason did not write. Move them, or choose another OUT.")
    known = [run, *run.superseded()] if run.begun else run.superseded()
    chosen = next(filter(identity.is_that_of, known), None) or _stale(run, known, identity, settings)
    if run.begun and chosen != run:
        _set_aside(run, identity.other_inputs(run, settings))
    if chosen and chosen != run:
        refuse_if_in_use(chosen.folder)
        shutil.rmtree(run.folder, ignore_errors=True)  # at most a scratch file that a kill left
        chosen.folder.rename(run.folder)
    asked = {"settings": settings.model_dump(mode="json"), "typed": settings.typed}
    if not chosen and (chosen := _twin(run, identity, settings)):
        _share(chosen, run, asked)
    if not chosen:
        record = {"format": FORMAT, "inputs": identity.inputs, **asked, "versions": _versions()}
        write_json(run.folder / RECORD, record | {"key": digest(identity.inputs, identity.code), "code": identity.code})
    elif not identity.is_that_of(run):
        _keep(run, identity)


def is_listed(folder: Path, stages: Iterable[str]) -> bool:
    """Whether `keep_stale` or `redo_stale` has this run's folder, its stage or all."""
    return bool({ALL, folder.name, _stage_name(folder)} & {*stages})


def wants_redo(folder: Path, settings: Settings) -> bool:
    """A name counts before `all`, and where both have it, keeping does."""
    keep, redo = (is_listed(folder, {*stages} - {ALL}) for stages in (settings.keep_stale, settings.redo_stale))
    return not keep and (redo or (ALL in settings.redo_stale and ALL not in settings.keep_stale))


def _stale(run: Run, known: list[Run], identity: Identity, settings: Settings) -> Run | None:
    """A run of these inputs and other code, if the user keeps it. Unless they say what to do with one, stop."""
    if wants_redo(run.folder, settings):
        return None
    name = _stage_name(run.folder)
    redo = f"To do it again, set redo_stale={name}; the old run is kept in a folder beside it."
    how = f'With make, that is SET="redo_stale={name}". Several stages are joined by commas, and `all` is every stage.'
    how *= bool(settings.profile)
    if stale := next((other for other in known if not identity.other_inputs(other, settings)), None):
        if is_listed(run.folder, settings.keep_stale):
            return stale
        cause = (
            "by georeason 0.4, which did not record its code"
            if stale.code is None
            else f"from the same inputs, but this has changed since: {_listing(identity.other_code(stale))}"
        )
        raise InputError(
            f"{stale.folder} was made {cause}. So it may not be what this code would give. Nothing was moved.\n"
            f"If the result still holds, set keep_stale={name}. {redo}\n{how}"
        )
    if run.begun and run.code is None and not is_listed(run.folder, settings.redo_stale):
        raise InputError(
            f"{run.folder} was made by georeason 0.4, from other inputs "
            f"({_listing(identity.other_inputs(run, settings))}), so it cannot stand for this run. Nothing was moved.\n"
            f"To leave it in place, choose another OUT. {redo}\n{how}"
        )
    return None


def _twin(run: Run, identity: Identity, settings: Settings) -> Run | None:
    """The same stage, finished under another variant's or ablation's name. One of other code only if that is kept."""
    if run.folder.parent.parent != settings.folder / "runs":
        return None
    name = _stage_name(run.folder)
    folders = sorted(run.folder.parent.glob("*/")) + sorted(run.folder.parent.glob(f"{SUPERSEDED}/*/"))
    others = [other for other in map(Run, folders) if other.finished and _stage_name(other.folder) == name]
    keeping = is_listed(run.folder, settings.keep_stale) and not wants_redo(run.folder, settings)
    kept = (other for other in others if keeping and not identity.other_inputs(other, settings))
    return next(filter(identity.is_that_of, others), None) or next(kept, None)


def _share(twin: Run, run: Run, asked: Mapping[str, Any]) -> None:
    """By hard links, so it takes no room, has the twin's key, and stays whole when the twin is replaced."""

    def link(source: str, target: str) -> None:
        try:
            os.link(source, target)
        except OSError:  # a file system without them
            shutil.copy2(source, target)

    with in_use([twin.folder]), TemporaryDirectory(prefix=".", dir=run.folder.parent) as scratch:
        copy = shutil.copytree(twin.folder, Path(scratch, run.folder.name), copy_function=link)
        write_json(copy / RECORD, {"shared_with": twin.folder.name} | twin.record | {**asked})
        shutil.rmtree(run.folder, ignore_errors=True)
        copy.rename(run.folder)
    print(f"{run.folder} has the inputs of {twin.folder.name}, and shares its files.")


def _keep(run: Run, identity: Identity) -> None:
    """Its key stays, so the runs that follow from it are still its own. The record says what was let pass."""
    record, changed = run.record, identity.other_code(run) if run.code is not None else ["all since version 0.4"]
    record["kept_despite"] = sorted({*record.get("kept_despite", ()), *changed})
    if "key" not in record:
        record["kept_as"] = identity.inputs
    write_json(run.folder / RECORD, record | {"code": identity.code | as_they_are_now(run.code or {})})
    print(f"Keeping {run.folder}, though this has changed: {_listing(changed)}.")


def _set_aside(run: Run, changed: list[str]) -> None:
    refuse_if_in_use(run.folder)
    first = run.folder.parent / SUPERSEDED / f"{run.folder.name}-{run.key[:12]}"
    places = (first.with_name(f"{first.name}.{number}") if number else first for number in count())
    aside = next(place for place in places if not place.exists())
    aside.parent.mkdir(exist_ok=True)
    run.folder.rename(aside)
    cause = f"other inputs ({_listing(changed)})" if changed else "other code"
    print(f"{run.folder} was made with {cause}. It is kept as {aside}.")


@contextmanager
def in_use(folders: Iterable[Path]) -> Iterator[None]:
    """Keep every process from moving these runs. Any number may use one, and a kill ends the use."""
    with ExitStack() as stack:
        for folder in folders:
            path = folder.with_name(f".{folder.name}.{uuid4().hex[:8]}.in-use")
            with suppress(OSError):  # a folder that cannot be written to
                stack.enter_context(FileLock(path))
                stack.callback(path.unlink, missing_ok=True)
        yield


def refuse_if_in_use(folder: Path) -> None:
    for path in folder.parent.glob(".*.in-use"):
        if path.name.rsplit(".", 2)[0] == f".{folder.name}":
            try:
                with FileLock(path, blocking=False):
                    path.unlink(missing_ok=True)
            except Timeout:
                raise InputError(
                    f"Another stage is running on {folder}, and these settings would replace it. Nothing was moved. "
                    "Wait for that stage, or choose another OUT."
                ) from None


def _stage_name(folder: Path) -> str:
    return MADE_MODELS if folder.parent.name == MADE_MODELS else folder.name.partition("-")[0]


def _listing(names: list[str]) -> str:
    return ", ".join(names[:NAMED]) + f" and {len(names) - NAMED} more" * (len(names) > NAMED)


def _versions() -> Mapping[str, str]:
    versions = dict.fromkeys(LIBRARIES, "unknown")
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):  # it is on the path, and not installed
            versions[name] = version(name)
    return versions
