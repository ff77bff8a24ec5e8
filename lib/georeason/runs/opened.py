"""The files that a user's method opens while it trains. `reach` cannot see a path that is put together only then."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from georeason.runs.folders import RECORD, Run
from georeason.runs.reach import origin_of_module
from georeason.support import distributed
from georeason.support.files import file_digest, write_json

OPENED = "opened "  # how these entries of a run's code begin
IGNORED = (".py", ".pyc", ".log")  # code counts by what it does
_watched: list[tuple[Run, set[Path]]] = []  # with the files that need no further look


@contextmanager
def noting_opened_files(run: Run, known: Iterable[Path]) -> Iterator[None]:
    """Each file is noted when it is first read, so a run that is killed has it too. `known` ones count already."""
    _listen()
    if distributed.place()[0] == 0:
        _watched.append((run, set(known)))
    try:
        yield
    finally:
        _watched.clear()


def as_they_are_now(code: Mapping[str, str]) -> dict[str, str]:
    """The entries of a run's code that are opened files."""
    paths = {name: Path(name.removeprefix(OPENED)) for name in code if name.startswith(OPENED)}
    return {name: file_digest(path) if path.is_file() else "" for name, path in paths.items()}


@cache
def _listen() -> None:
    sys.addaudithook(_on_event)  # Python cannot remove one


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _watched or isinstance(arguments[0], int) or not _by_the_user(sys._getframe(1)):
        return
    (run, seen), path = _watched[0], Path(os.fsdecode(arguments[0])).absolute()
    writing = arguments[2] & (os.O_WRONLY | os.O_RDWR)
    outside = path.suffix in IGNORED or path.is_relative_to(sys.prefix) or path.parts[1:2] in [("proc",), ("sys",)]
    if not outside and (writing or (path not in seen and path.is_file())):
        seen.add(path)
        record, name = run.record, f"{OPENED}{path}"
        code = {key: value for key, value in record["code"].items() if key != name}  # what it writes is no input
        code |= {} if writing else {name: record["code"].get(name) or file_digest(path)}
        if code != record["code"]:
            write_json(run.folder / RECORD, record | {"code": code})


def _by_the_user(frame: FrameType | None) -> bool:
    """Whether the nearest caller that is neither Python nor a package is the user's code, and not ours."""
    while frame:
        origin = origin_of_module(frame.f_globals.get("__name__", ""), frame.f_globals.get("__file__"))
        if origin in ("user", "library"):
            return origin == "user"
        frame = frame.f_back
    return False
