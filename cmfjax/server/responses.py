"""OpenAI's Responses API, as a translation to and from chat completions. It keeps no state."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import count

from cmfjax._io.files import Json
from cmfjax.errors import InputError
from cmfjax.server.writers import new_id

_RENAMED = {"max_output_tokens": "max_tokens"}
_TRANSLATED = {"input", "instructions", "tools", "tool_choice", "text", "reasoning"}
_IGNORED = {"include", "stream_options", "truncation", "max_tool_calls"}
_TEXT, _THOUGHT, _CALL = "message", "reasoning", "function_call"
_DELTAS = {_TEXT: "output_text", _THOUGHT: "reasoning_text", _CALL: "function_call_arguments"}


def chat_body(body: Json) -> Json:
    """What has no counterpart is passed on, and so refused by name."""
    body = {key: value for key, value in body.items() if value is not None}
    if body.get("previous_response_id") or body.get("conversation"):
        raise InputError("this server keeps no responses; send the whole conversation as input")
    if body.get("truncation", "disabled") != "disabled" or body.pop("background", False):
        raise InputError("truncation and background are not supported")
    chat = {_RENAMED.get(k, k): v for k, v in body.items() if k not in _TRANSLATED | _IGNORED}
    try:
        more = {
            "messages": _messages(body.get("instructions"), body["input"]),
            "tools": [*map(_function, body.get("tools", ()))],
            "tool_choice": _choice(body.get("tool_choice")),
            "response_format": _format(body.get("text", {}).get("format")),
            "reasoning_effort": body.get("reasoning", {}).get("effort"),
            "stream_options": body.get("stream") and {"include_usage": True},
        }
    except KeyError as error:
        raise InputError(f"the request lacks {error}") from None
    except (TypeError, AttributeError):
        raise InputError("input, tools, text or reasoning has the wrong shape") from None
    return chat | {key: value for key, value in more.items() if value}


def _messages(instructions: str | None, items: str | list[Json]) -> list[Json]:
    messages = [{"role": "system", "content": instructions}] if instructions else list[Json]()

    def assistant() -> Json:
        """A reply's thinking, text and calls are separate items."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        if (kind := item.get("type", _TEXT)) == _CALL:
            call = {"id": item["call_id"]} | _function({k: item[k] for k in ("name", "arguments")})
            assistant().setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item["call_id"], "content": _text(item["output"])}
            )
        elif kind == _THOUGHT:
            assistant()["reasoning_content"] = _text(item.get("content") or "")
        elif kind != _TEXT:
            raise InputError(f"input items of the type {kind!r:.40} are not supported")
        elif item["role"] == "assistant":
            assistant()["content"] += _text(item["content"])
        else:
            messages.append({"role": item["role"], "content": _text(item["content"])})
    return messages


def _text(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    if not all("text" in part for part in content):
        raise InputError("an input must hold text and nothing else")
    return "\n".join(part["text"] for part in content)


def _function(tool: Json) -> Json:
    if tool.get("type", "function") != "function":
        raise InputError(f"tools of the type {tool['type']!r:.40} are not supported")
    own = {key: value for key, value in tool.items() if key != "type" and value is not None}
    return {"type": "function", "function": own}


def _choice(choice: Json | str | None) -> Json | str | None:
    if not isinstance(choice, dict):
        return choice
    if choice["type"] != "allowed_tools":
        return _function(choice)
    allowed = {"mode": choice["mode"], "tools": [*map(_function, choice["tools"])]}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def _format(given: Json | None) -> Json | None:
    if not given or given["type"] != "json_schema":
        return given
    own = {key: value for key, value in given.items() if key != "type"}
    return {"type": "json_schema", "json_schema": own}


async def translated(parts: AsyncGenerator[Json], asked: Json) -> AsyncGenerator[Json]:
    """A chat completion as a response, or its chunks as events."""
    response, numbers = _Response(asked), count()

    async def events() -> AsyncGenerator[Json]:
        async with aclosing(parts):
            async for part in parts:
                for event in response.after(part):
                    yield event
        for event in response.ending():
            yield event

    async with aclosing(events()) as arriving:
        async for event in arriving:
            if asked.get("stream"):
                yield event | {"sequence_number": next(numbers)}
    if not asked.get("stream"):
        yield event["response"]


class _Response:
    def __init__(self, asked: Json) -> None:
        usual = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        self._head = {
            name: usual[name] if asked.get(name) is None else asked[name] for name in usual
        }
        self._output: list[Json] = []
        self._open: tuple[str, object] | None = None
        self._item: Json = {}
        self._said, self._finish, self._usage = "", "stop", Json()

    def after(self, part: Json) -> Iterator[Json]:
        if "id" not in self._head:
            own = {name: part.get(name) for name in ("id", "model", "route")}
            self._head |= own | {"object": "response", "created_at": part.get("created", 0)}
            for kind in ("created", "in_progress"):
                yield {"type": f"response.{kind}", "response": self._whole("in_progress")}
        self._usage = part.get("usage") or self._usage
        for choice in part["choices"][:1]:
            said = choice.get("delta") or choice.get("message") or {}
            self._finish = choice.get("finish_reason") or self._finish
            for kind, key in ((_THOUGHT, "reasoning_content"), (_TEXT, "content")):
                yield from self._add((kind, None), said[key], {}) if said.get(key) else ()
            for place, call in enumerate(said.get("tool_calls") or ()):
                function = call.get("function") or {}
                named = {"call_id": call.get("id"), "name": function.get("name")}
                which = _CALL, call.get("index", place)
                yield from self._add(which, function.get("arguments") or "", named)

    def ending(self) -> Iterator[Json]:
        yield from self._close()
        counts = {
            "input_tokens": self._usage.get("prompt_tokens", 0),
            "output_tokens": self._usage.get("completion_tokens", 0),
        }
        details = {
            "total_tokens": sum(counts.values()),
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        status = "incomplete" if self._finish == "length" else "completed"
        cut = {"reason": "max_output_tokens"} if status == "incomplete" else None
        whole = self._whole(status) | {"usage": counts | details, "incomplete_details": cut}
        yield {"type": f"response.{status}", "response": whole}

    def _whole(self, status: str) -> Json:
        return self._head | {"status": status, "output": [*self._output], "error": None}

    def _add(self, which: tuple[str, object], text: str, named: Json) -> Iterator[Json]:
        kind = which[0]
        if which != self._open:
            yield from self._close()
            own: Json = {_TEXT: {"role": "assistant"}, _THOUGHT: {"summary": []}, _CALL: named}
            self._open, self._said = which, ""
            self._item = {"id": new_id(kind), "type": kind} | own[kind]
            empty: Json = {"arguments": ""} if kind == _CALL else {"content": []}
            yield self._event(
                "output_item.added", item=self._item | empty | {"status": "in_progress"}
            )
            if kind != _CALL:
                yield self._event("content_part.added", part=self._part())
        self._said += text
        yield self._event(f"{_DELTAS[kind]}.delta", delta=text, logprobs=[])

    def _close(self) -> Iterator[Json]:
        if self._open is None:
            return
        if (kind := self._open[0]) == _CALL:
            filled: Json = {"arguments": self._said}
            yield self._event(f"{_DELTAS[kind]}.done", name=self._item["name"], **filled)
        else:
            filled = {"content": [self._part()]}
            yield self._event(f"{_DELTAS[kind]}.done", text=self._said, logprobs=[])
            yield self._event("content_part.done", part=self._part())
        item = self._item | filled | {"status": "completed"}
        yield self._event("output_item.done", item=item)
        self._output.append(item)
        self._open = None

    def _part(self) -> Json:
        return {"type": _DELTAS[self._item["type"]], "text": self._said, "annotations": []}

    def _event(self, name: str, /, **fields: object) -> Json:
        place = {"item_id": self._item["id"], "output_index": len(self._output), "content_index": 0}
        return {"type": f"response.{name}"} | place | fields
