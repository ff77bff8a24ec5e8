"""Long work in parts that each land whole, so that it resumes and its memory does not grow with it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from georeason.files import replacing
from georeason.progress import Progress

T = TypeVar("T")


def in_shards(
    folder: Path, suffix: str, items: Sequence[T], size: int, write: Callable[[Sequence[T], Path], None], label: str
) -> None:
    """Call `write` for each run of `size` items that has no file yet. Sorted by name, the files are in order."""
    todo = {folder / f"{number * size:09d}{suffix}": own for number, own in enumerate(batches(items, size))}
    todo = {path: own for path, own in todo.items() if not path.exists()}
    done = len(items) - sum(map(len, todo.values()))
    progress = Progress(label, len(items), done)
    for path, own in todo.items():
        with replacing(path) as scratch:
            write(own, scratch)
        progress.show(done := done + len(own))


def shards(folder: Path, suffix: str) -> list[Path]:
    return sorted(folder.glob(f"[0-9]*{suffix}"))


def batches(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[first : first + size] for first in range(0, len(items), size)]
