"""Replies in OpenAI's shapes, each with the route that it took."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from cmfjax._io.files import Json
from cmfjax.routing import Decision, Reply
from cmfjax.server.sequences import Delta, TokenOdds


def new_id(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex}"


def model(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "cmfjax"}


def usage(reply: Reply) -> Json:
    counts = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.completion_tokens}
    return counts | {"total_tokens": sum(counts.values())}


def route(decision: Decision) -> Json:
    """`confidence` is a label's calibrated probability. Other lanes have only a `score`."""
    return {"confidence": None} | decision.to_json()


class CompletionWriter:
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, reply_id: str, model: str, decision: Decision) -> None:
        identity = {"id": reply_id, "created": int(time.time())}
        self._head, self._route = identity | {"model": model}, {"route": route(decision)}
        self._offset = 0

    def whole(self, reply: Reply, deltas: Sequence[Delta]) -> Json:
        odds = [token for delta in deltas for token in delta.odds]
        said = replace(reply, text="".join(delta.text for delta in deltas))
        choice = self._choice(self._message(said), odds, reply.finish_reason)
        return (
            self._head
            | self._route
            | {"object": self.whole_object, "choices": [choice], "usage": usage(reply)}
        )

    def opening(self) -> Json:
        return self.chunk(Delta("")) | self._route

    def chunk(self, delta: Delta) -> Json:
        return self._chunk([self._choice(self._delta(delta), delta.odds, None)])

    def closing(self, reply: Reply) -> Json:
        return self._chunk([self._choice(self._last_delta(reply), [], reply.finish_reason)])

    def usage_chunk(self, reply: Reply) -> Json:
        return self._chunk([]) | {"usage": usage(reply)}

    def _chunk(self, choices: list[Json]) -> Json:
        return self._head | {"object": self.chunk_object, "choices": choices}

    def _choice(self, content: Json, odds: Sequence[TokenOdds], finish: str | None) -> Json:
        return {
            "index": 0,
            **content,
            "logprobs": self._odds(odds) if odds else None,
            "finish_reason": finish,
        }

    def _message(self, reply: Reply) -> Json:
        return {"text": reply.text}

    def _delta(self, delta: Delta) -> Json:
        return {"text": delta.text}

    def _last_delta(self, reply: Reply) -> Json:
        return {"text": ""}

    def _odds(self, odds: Sequence[TokenOdds]) -> Json:
        *offsets, self._offset = accumulate((len(t.text) for t in odds), initial=self._offset)
        return {
            "text_offset": offsets,
            "tokens": [token.text for token in odds],
            "token_logprobs": [token.logprob for token in odds],
            "top_logprobs": [
                None if token.logprob is None else _by_text(token.top) for token in odds
            ],
        }


class ChatWriter(CompletionWriter):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Json:
        return (
            self._chunk([self._choice({"delta": {"role": "assistant", "content": ""}}, [], None)])
            | self._route
        )

    def _message(self, reply: Reply) -> Json:
        content = None if reply.tool_calls and not reply.text else reply.text
        more = {
            "tool_calls": [call.to_json() for call in reply.tool_calls],
            "reasoning_content": reply.thinking,
        }
        return {"message": {"role": "assistant", "content": content} | _present(more)}

    def _delta(self, delta: Delta) -> Json:
        return {"delta": _present({"content": delta.text, "reasoning_content": delta.thinking})}

    def _last_delta(self, reply: Reply) -> Json:
        calls = [call.to_json() | {"index": n} for n, call in enumerate(reply.tool_calls)]
        return {"delta": _present({"tool_calls": calls})}

    def _odds(self, odds: Sequence[TokenOdds]) -> Json:
        def of(token: TokenOdds) -> Json:
            return {"token": token.text, "logprob": token.logprob, "bytes": [*token.data]}

        return {"content": [of(token) | {"top_logprobs": [*map(of, token.top)]} for token in odds]}


def _by_text(ranked: Sequence[TokenOdds]) -> Json:
    """Parts of characters look alike, and the likeliest of them stands."""
    found: Json = {}
    for token in ranked:
        found.setdefault(token.text, token.logprob)
    return found


def _present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}
