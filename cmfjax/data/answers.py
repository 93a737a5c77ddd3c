"""A reply as thinking, text and tool calls, and the one way in which we write all three as text.

A row's `response` is in that form, whichever form the model's own template has.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

from cmfjax.data.messages import ToolCall, json_text

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
_WRITTEN_CALL = re.compile(f"^{CALL}\n(.*)\n{END_CALL}$", re.MULTILINE)


@dataclass(frozen=True)
class Answer:
    text: str
    thinking: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()

    def written(self) -> str:
        thought = f"{THINK}\n{self.thinking}\n{END_THINK}\n\n" if self.thinking else ""
        return thought + with_calls(self.text, self.tool_calls)


def with_calls(text: str, calls: Iterable[ToolCall]) -> str:
    blocks = [
        f'{CALL}\n{{"name": {json_text(call.name)}, "arguments": {call.arguments}}}\n{END_CALL}'
        for call in calls
    ]
    return "\n".join([text, *blocks] if text else blocks)


def written_calls(text: str) -> Answer:
    """The inverse of `with_calls`. Text that it could not have written has no calls."""
    try:
        found = [json.loads(block) for block in _WRITTEN_CALL.findall(text)]
        calls = tuple(ToolCall(call["name"], json_text({**call["arguments"]})) for call in found)
    except (ValueError, KeyError, TypeError, RecursionError):
        return Answer(text)
    before = text.partition(f"{CALL}\n")[0].removesuffix("\n")
    named = all(isinstance(call.name, str) for call in calls)
    exact = calls and named and with_calls(before, calls) == text
    return Answer(before, None, calls) if exact else Answer(text)


def split_thinking(text: str, opened: bool = False) -> tuple[str | None, str]:
    """The think block at the start of a reply, if any, and the rest.

    A block that is never closed is all thinking. `opened` says that the prompt began one.
    """
    if not opened and not text.lstrip().startswith(THINK):
        return None, text
    thinking, _, rest = text.lstrip().removeprefix(THINK).partition(END_THINK)
    return thinking.strip(), rest.lstrip("\n")


def read_response(response: str) -> Answer:
    """The parts of a row's response."""
    thinking, rest = split_thinking(response) if END_THINK in response else (None, response)
    answer = written_calls(rest)
    return Answer(answer.text, thinking or None, answer.tool_calls)
