"""Reward functions as TRL defines them."""

import asyncio
import inspect
import math
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from georeason.support.errors import InputError

# Called with keywords: prompts, completions, completion_ids, and a list per field of the examples.
RewardFunction = Callable[..., Sequence[float | None] | Awaitable[Sequence[float | None]]]


def completion_text(completion: str | Sequence[Mapping[str, Any]]) -> str:
    """The text of a completion, whether plain or a list of chat messages."""
    if isinstance(completion, str):
        return completion
    message = completion[-1]
    if "reasoning_content" in message:  # TRL splits the reasoning off for templates that know it
        return f"<think>{message['reasoning_content']}</think>{message['content']}"
    return message["content"]


def call_rewards(functions: Sequence[RewardFunction], **columns: Any) -> dict[str, list[float | None]]:
    """Each function's rewards, by its name. None means that it does not apply. Asynchronous ones run together."""
    results: list[Any] = [function(**columns) for function in functions]
    if any(map(inspect.isawaitable, results)):
        waiting = asyncio.run_coroutine_threadsafe(_awaited(results), _event_loop(os.getpid()))
        try:
            results = waiting.result()
        finally:
            waiting.cancel()  # after an interrupt, they would go on in the background
    rewards: dict[str, list[float | None]] = {}
    for number, (function, result) in enumerate(zip(functions, results, strict=True)):
        name, count = getattr(function, "__name__", type(function).__name__), len(columns["completions"])
        values = [None if value is None else float(value) for value in result] if isinstance(result, Iterable) else []
        if len(values) != count or not all(math.isfinite(value or 0) for value in values):
            raise InputError(
                f"Reward function {name} returned {values or result} for {count} completions. "
                "It must return one finite number, or None, for each."
            )
        rewards[f"{name}_{number}" if name in rewards else name] = values
    return rewards


async def _awaited(results: list[Any]) -> list[Any]:
    return await asyncio.gather(*(each if inspect.isawaitable(each) else asyncio.sleep(0, each) for each in results))


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """In a thread of its own, since Jupyter's is busy with the cell. It stays, since clients bind to their first."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop
