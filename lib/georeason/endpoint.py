"""Requests to an OpenAI-compatible endpoint."""

import base64
import io
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any, TypeVar

from PIL import Image

from georeason.errors import InputError

KEY_VARIABLE = "GEOREASON_API_KEY"  # not OPENAI_API_KEY, which must not go to whatever endpoint is named
PARALLEL, RETRIES = 8, 10
SENT_SIDE = 1536
T = TypeVar("T")


@dataclass(frozen=True)
class Endpoint:
    model: str
    url: str

    def ask(
        self, requests: Sequence[T], message: Callable[[T], tuple[str, Image.Image | None]], **options: Any
    ) -> Iterator[tuple[T, Any]]:
        """Each request with its first choice, as they arrive. A failure is raised after the rest have been given."""
        import openai  # slow to import, and every notebook imports this module

        key, failure = os.environ.get(KEY_VARIABLE, "").strip(), None
        # The client waits as long as a rate limit says, and otherwise backs off.
        client: Any = openai.OpenAI(base_url=self.url, api_key=key or "none", max_retries=RETRIES)

        def choice(request: T) -> Any:
            messages = [{"role": "user", "content": _content(*message(request))}]
            reply = client.chat.completions.create(model=self.model, messages=messages, **options)
            if not getattr(reply, "choices", None):
                raise openai.OpenAIError("its reply is not a chat completion")
            reply.choices[0].message.content = _without(key, reply.choices[0].message.content or "")
            return reply.choices[0]

        with client, ThreadPoolExecutor(PARALLEL) as pool:
            asked = {pool.submit(choice, request): request for request in requests}
            for future in as_completed(asked):
                try:
                    yield asked[future], future.result()
                except openai.OpenAIError as error:
                    failure = failure or _without(key, str(error))[:300]
        if failure:
            raise InputError(
                f"{self.url} did not answer for {self.model}: {failure}\n"
                f"Check the address, the model's name and {KEY_VARIABLE}, then run again: finished work is kept."
            )


def _content(text: str, image: Image.Image | None) -> list[dict[str, Any]]:
    content: list[dict[str, Any]] = [{"type": "text", "text": text}]
    if image:
        small, encoded = image.copy(), io.BytesIO()
        small.thumbnail((SENT_SIDE, SENT_SIDE))
        small.save(encoded, "JPEG", quality=92)
        url = "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
        content.insert(0, {"type": "image_url", "image_url": {"url": url}})
    return content


def _without(key: str, text: str) -> str:
    """Servers echo a key that they refuse."""
    return text.replace(key, "[key]") if len(key) >= 8 else text
