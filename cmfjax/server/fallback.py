"""Passing a request that no skill takes to another server, and its reply back."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import openai
from starlette.exceptions import HTTPException

from cmfjax._io.files import Json
from cmfjax._io.remote import Remote
from cmfjax.data.exchange import response_of

_MOST_OPEN = 256
# A client can mend these, or wait. Any other fault is the server's.
_PASSED_ON = (400, 413, 422, 429)


class Fallback:
    """It never retries, since the client does."""

    def __init__(self, remote: Remote, seconds: float) -> None:
        self.remote, self._seconds, self._open = remote, seconds, 0
        self._client = openai.AsyncOpenAI(**remote.settings(), max_retries=0, timeout=seconds)

    async def parts(self, path: str, body: Json) -> AsyncGenerator[Json]:
        """The whole reply, or each chunk of a stream. None may take longer than the limit."""
        sent = body | {"model": self.remote.model}
        with self._as_one_call():
            if not body.get("stream"):
                async with asyncio.timeout(self._seconds):
                    whole = await self._client.post(path, body=sent, cast_to=object)
                yield _checked(whole)
                return
            async with asyncio.timeout(self._seconds):
                stream = await self._client.post(
                    path,
                    body=sent,
                    cast_to=object,
                    stream=True,
                    stream_cls=openai.AsyncStream[object],
                )
            async with stream:
                has_ended = False
                while (
                    chunk := await asyncio.wait_for(anext(stream, None), self._seconds)
                ) is not None:
                    has_ended |= any(c.get("finish_reason") for c in _checked(chunk)["choices"])
                    yield _checked(chunk)
            if not has_ended:
                raise ValueError("its stream ended before the reply did")

    @contextmanager
    def _as_one_call(self) -> Iterator[None]:
        if self._open >= _MOST_OPEN:
            raise HTTPException(429, f"{self._open} requests are waiting for the fallback")
        self._open += 1
        try:
            yield
        except Exception as error:
            status = getattr(error, "status_code", None)
            is_slow = isinstance(error, TimeoutError | openai.APITimeoutError)
            status = status if status in _PASSED_ON else 504 if is_slow else 502
            raise HTTPException(status, self.remote.describe(error)) from None
        finally:
            self._open -= 1


def _checked(part: Any) -> Json:
    choices = part.get("choices") if isinstance(part, dict) else None
    if not isinstance(choices, list) or not all(isinstance(choice, dict) for choice in choices):
        raise ValueError("its reply is no completion")
    return part


def answer_in(parts: list[Json]) -> tuple[str | None, str | None]:
    """The first choice's answer as a row holds it, and why that ended."""
    text, finish, calls = "", None, dict[object, Json]()
    with suppress(AttributeError, TypeError, ValueError):
        for choice in (c for part in parts for c in part["choices"] if not c.get("index")):
            said = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
            text, finish = text + (said.get("content") or ""), choice.get("finish_reason") or finish
            for place, call in enumerate(said.get("tool_calls") or ()):
                own = calls.setdefault(call.get("index", place), {"name": "", "arguments": ""})
                for key in own:
                    own[key] += (call.get("function") or {}).get(key) or ""
        return response_of({"content": text, "tool_calls": [*calls.values()]}), finish
    return None, finish
