"""One record as a request and a reply, in the shapes of TRL, OpenAI, ShareGPT and LLaMA-Factory."""

import re
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from cmfjax._io.files import Json
from cmfjax.data.columns import (
    CALL_NAMES,
    CONVERSATION_NAMES,
    LAST_RESORTS,
    USUAL,
    Columns,
    column_name,
    find_response,
    known_names,
    named_prompt,
    prompt_names,
    response_names,
    usual_prompt,
)
from cmfjax.data.conversations import (
    Conversation,
    Request,
    with_arguments,
    with_system,
)
from cmfjax.data.messages import json_text, parse_tools
from cmfjax.data.rows import Row
from cmfjax.data.turns import (
    from_cell,
    is_messages,
    listed_calls,
    listed_messages,
    request_and_reply,
    role_of,
    said,
)
from cmfjax.data.values import as_text, check_text, is_blank, with_numbers
from cmfjax.errors import InputError

_MESSAGE_KEYS = {
    *("role", "content", "from", "value", "name", "weight", "loss"),
    *("tool_calls", "function_call", "tool_call_id", "reasoning_content", "thinking"),
}


_END_MARKERS = re.compile(r"(\s*<[^<>]{1,30}>){0,3}\s*")


class BlankError(InputError):
    """A row has the column, and nothing in it."""


class Shaped(NamedTuple):
    row: Row
    left: Json
    """Whatever else the record holds, by its written name."""
    giveaway: str | None
    """How the prompt, whose column was a guess, seems to end with its own answer."""


class _Fields:
    """A record's columns, which remembers those that were read."""

    def __init__(self, record: Json, columns: Columns) -> None:
        self.held: Json = {}
        self.written: dict[str, str] = {}
        self.read: set[str] = set()
        for key, value in _unwrapped(record).items():
            name = column_name(key)
            if self.held.setdefault(name, value) != value and name in known_names(columns):
                raise InputError(f'two columns are named "{name}"')
            self.written.setdefault(name, key)

    def take(self, *names: str) -> Any:
        """The value of the first of these columns that has one."""
        name = next((name for name in names if not is_blank(self.held.get(name))), None)
        self.read.add(name or "")
        return self.held[name] if name else None

    def text(self, *names: str) -> str:
        return as_text(self.take(*names), names[0])

    def lacks(self, role: str, column: str | None) -> InputError:
        if column:
            return BlankError(f'no "{role}": "{column}" is empty; fill it in or remove the row')
        has = f"{[*self.written.values()]!s:.100}"
        return InputError(f'no "{role}"; the row has {has}. Name its column with --{role}-column')


def to_row(record: Any, columns: Columns, answered: bool | None) -> Shaped:
    if isinstance(record, str):
        record, columns = {"prompt": record}, USUAL
    if not isinstance(record, dict):
        raise InputError('expected an object such as {"prompt": "..."}')
    fields = _Fields(record, columns)
    verdict = _take_verdict(fields, columns)
    messages = _history(fields) + _asked(fields, columns)
    if answered is None:
        said_by = role_of(messages[-1]) if messages else None
        held = (find_response(columns, fields.held) or "", *CALL_NAMES)
        answered = said_by in ("assistant", "gpt") or fields.take(*held) is not None
    if answered:
        messages = _with_reply(fields, columns, messages)
        if verdict is False or any(
            messages[-1].get(key) in ("0", "0.0", False) for key in ("weight", "loss")
        ):
            raise InputError("its reply is marked as one not to learn; remove such rows")
    request, response = request_and_reply(messages)
    if answered and not response:
        raise fields.lacks("response", find_response(columns, fields.held))
    lang, src = (str(fields.take(key) or "?") for key in ("lang", "src"))
    if any("\ud800" <= letter <= "\udfff" for letter in lang + src):
        raise InputError('"lang" or "src" is not valid Unicode')
    row = Row("", response if answered else None, lang, src).asking(_with_settings(request, fields))
    left = {fields.written[name]: v for name, v in fields.held.items() if name not in fields.read}
    for message in messages:
        left |= {f"messages.{k}": v for k, v in message.items() if k not in _MESSAGE_KEYS}
    return Shaped(row, left, None if named_prompt(columns, fields.held) else _giveaway(fields))


def _unwrapped(record: Json) -> Json:
    """OpenAI's batch files have the request in `body`, and its preference files in `input`."""
    for key in ("body", "input"):
        if isinstance(inner := record.get(key), dict) and "messages" in inner:
            return {name: value for name, value in record.items() if name != key} | inner
    return record


def _take_verdict(fields: _Fields, columns: Columns) -> bool | None:
    """In KTO data, a true or false beside the reply says whether it is a good one."""
    held = fields.held
    talks = [held[name] for name in CONVERSATION_NAMES if is_messages(held.get(name))]
    has_reply = "completion" in held or any(
        role_of(talk[-1]) in ("assistant", "gpt") for talk in talks
    )
    for name in ("kto_tag", "label") if has_reply else ("kto_tag",):
        if isinstance(held.get(name), bool) and name != column_name(columns.response or ""):
            return bool(held.pop(name))
    return None


def _history(fields: _Fields) -> list[Json]:
    """LLaMA-Factory's earlier turns. A `history` of any other form is left unread."""
    pairs = from_cell(fields.held.get("history"))
    if not is_messages(pairs):
        if not isinstance(pairs, list) or any(type(p) is not list or len(p) != 2 for p in pairs):
            return []
        roles = ("user", "assistant")
        pairs = [said(*turn) for pair in pairs for turn in zip(roles, pair, strict=True)]
    fields.take("history")
    return listed_messages(pairs, "history")


def _asked(fields: _Fields, columns: Columns) -> list[Json]:
    """The record's prompt or its conversation, which may end with the reply."""
    held = fields.held
    named = named_prompt(columns, held)
    parts = named or usual_prompt(columns, held)
    if parts and (parts[0] in CONVERSATION_NAMES or is_messages(held[parts[0]])):
        return listed_messages(fields.take(parts[0]), parts[0])
    has_prompt = any(not is_blank(held[name]) for name in parts)
    talk = next((name for name in CONVERSATION_NAMES if held.get(name) not in (None, "")), None)
    if not talk and not has_prompt and is_messages(held.get("chosen")):
        talk = "chosen"  # TRL's preferences with an implicit prompt
    # Chat data sets often repeat the first message as a prompt; the messages say more.
    if talk and not named and not (has_prompt and _is_plain_pair(fields, parts[0], columns)):
        return listed_messages(fields.take(talk), talk)
    if not has_prompt:
        raise fields.lacks("prompt", parts[0] if parts else None)
    texts = [text for name in parts if (text := fields.text(name))]
    if not named and parts[0] == "prompt":
        texts = texts[:1] + [text for text in texts[1:] if len(text) < 20 or text not in texts[0]]
    return [said("user", "\n\n".join(texts))]


def _is_plain_pair(fields: _Fields, prompt: str, columns: Columns) -> bool:
    names = (response_names(columns) - LAST_RESORTS) & fields.held.keys()
    return prompt not in LAST_RESORTS and any(not is_messages(fields.held[n]) for n in names)


def _giveaway(fields: _Fields) -> str | None:
    """Data sets often add a column with the whole example, question and answer, for training."""

    def texts(names: set[str]) -> dict[str, str]:
        found = {name: fields.held.get(name) for name in sorted(names)}
        return {k: v.strip() for k, v in found.items() if isinstance(v, str) and v.strip()}

    asked, answers = texts(prompt_names(USUAL)), texts(response_names(USUAL)).values()
    for name, other in product(asked.keys() & fields.read, sorted(asked.keys() - fields.read)):
        rest = asked[name].partition(asked[other])[2]
        if any(a in rest and _END_MARKERS.fullmatch(rest.rpartition(a)[2]) for a in answers):
            better = "+".join(usual_prompt(USUAL, asked.keys() - {name}))
            return (
                f'"{name}" holds "{other}" and then the response, and so would give the answer '
                f"away; pass --prompt-column {better}, or --prompt-column {name} to keep it"
            )
    return None


def _with_reply(fields: _Fields, columns: Columns, messages: list[Json]) -> list[Json]:
    """`messages`, ending with the reply. A named column wins over a reply that they have."""
    named = column_name(columns.response or "") in fields.held and bool(columns.response)
    if role_of(messages[-1]) in ("assistant", "gpt"):
        if not named:
            return messages
        messages = messages[:-1]
    column = find_response(columns, fields.held)
    calls = fields.take(*CALL_NAMES) if column in CALL_NAMES or not named else None
    reply = fields.held[column] if column and column not in CALL_NAMES else None
    fields.read.add(column or "")
    if is_messages(reply) or is_messages([reply]):
        more = listed_messages(reply if isinstance(reply, list) else [reply], column or "")
        restates = role_of(more[0]) in ("system", "user", "human")
        return more if restates else messages + more
    if isinstance(reply, dict | list):
        reply = json_text(with_numbers(reply))
    last = said("assistant", as_text(reply, column or ""))
    return [*messages, last | ({"tool_calls": listed_calls(calls)} if calls is not None else {})]


def _with_settings(request: Conversation, fields: _Fields) -> Request:
    tools = parse_tools(with_numbers(fields.take("tools", "functions")))
    check_text("".join(tools), "tools")
    system = (
        fields.text("system", "system_prompt", "system prompt") if request.system is None else None
    )
    arguments = from_cell(with_numbers(fields.take("chat_template_kwargs")))
    return with_system(with_arguments(replace(request, tools=tools), arguments), system)
