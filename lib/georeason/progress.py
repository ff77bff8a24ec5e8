"""Progress with the time left, as plain lines that read well in a notebook, a terminal and a log."""

import time
from collections.abc import Collection, Iterator
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
QUIET_SECONDS = 30.0


class Progress:
    """Prints at most one line every `QUIET_SECONDS`, so short work prints nothing."""

    def __init__(self, label: str, total: int, done: int = 0) -> None:
        self.label, self.total, self.initial = label, total, done
        self.started = self.printed = time.monotonic()

    def show(self, done: int, note: str = "") -> None:
        now = time.monotonic()
        if now - self.printed >= QUIET_SECONDS:
            self.printed = now
            layout = "{desc}: {n}/{total}, {elapsed} gone, {remaining} left{postfix}"
            meter = {"prefix": self.label, "bar_format": layout, "postfix": note, "initial": self.initial}
            print(tqdm.format_meter(done, self.total, now - self.started, **meter), flush=True)


def track(items: Collection[T], label: str) -> Iterator[T]:
    progress = Progress(label, len(items))
    for done, item in enumerate(items, 1):
        yield item
        progress.show(done)
