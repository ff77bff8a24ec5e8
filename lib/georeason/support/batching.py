"""Items in batches of one size, in groups of one key, and at even steps."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
K = TypeVar("K")


def batches(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[first : first + size] for first in range(0, len(items), size)]


def spread(items: Sequence[T], count: int | None) -> list[T]:
    """So many, or all. At even steps, so that a file ordered by task or class gives some of each."""
    count = min(count or len(items), len(items))
    return [items[number * len(items) // count] for number in range(count)]


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """The groups, and the items in each, keep the order in which they came."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
