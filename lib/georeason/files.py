"""Reading, writing and fingerprinting files, so that a kill never leaves half of one."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO
from uuid import uuid4

from georeason.errors import InputError

MAX_LINE = 2**24  # characters

_FULL = re.compile("No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing|unexpected pos ")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` once the block has finished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid4().hex[:8]}.{path.name}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def explaining_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors and torch each have an error of their own for it
        if not _FULL.search(f"{error} {error.__context__}"):
            raise
        raise InputError(
            f"The disk is full at {folder}. What was finished is kept: free some room, and run the same command again."
        ) from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, default=str) + "\n")


def read_json(path: Path) -> Any:
    """One of our own files."""
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or move its folder away and run again.") from None


def read_versioned(path: Path, latest: int) -> dict[str, Any]:
    stored = read_json(path)
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise InputError(f"{path} was not written by georeason: it has no format number. Check the path.")
    if stored["format"] > latest:
        raise InputError(f"{path} was written by a later georeason. Upgrade to open it.")
    return stored


@contextmanager
def held(path: Path, option: str) -> Iterator[None]:
    """Keep other processes from writing `path`. `option` is the one that chooses it."""
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path.with_name(f".{path.name}.lock")).acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another process is writing {path}. Wait for it, or choose another {option}.") from None
    with lock:
        yield


def read_text(path: Path) -> str:
    """A user's text file."""
    with _opened(path) as file:
        return file.read()


def read_yaml(path: Path) -> Any:
    import yaml

    try:
        return yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None


def numbered_lines(path: Path) -> list[tuple[int, str]]:
    """The lines of a text file that are not blank, with their numbers."""
    lines = []
    with _opened(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line := line.removesuffix("\n")) > MAX_LINE:
                raise InputError(f"{path}, line {number} has over {MAX_LINE:,} characters. Put one record on a line.")
            if line.strip():
                lines.append((number, line))
    return lines


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*values: Any) -> str:
    """A fingerprint of JSON-like values that is the same in every process."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()
