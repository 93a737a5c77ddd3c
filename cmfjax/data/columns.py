"""Which of a row's columns hold its prompt and its response."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from cmfjax.errors import InputError

# Earlier groups win. Two names from one group leave the choice to the user.
_PROMPT_NAMES = (
    ("prompt",),
    ("instruction",),
    ("text", "question", "query"),
    ("input", "key"),
    ("problem", "request"),
)
_RESPONSE_NAMES = (
    ("response",),
    ("completion", "output", "answer", "label"),
    ("value",),
    ("chosen", "preferred_output", "solution", "target"),
)
LAST_RESORTS = {*_PROMPT_NAMES[-1], *_RESPONSE_NAMES[-1]}
"""Beside a conversation, these are only what it was made from."""
CONVERSATION_NAMES = ("messages", "conversations", "conversation")
CALL_NAMES = ("tool_calls", "tool_call", "function_call", "tool calls", "tool call")
# These hold the material that a prompt asks about.
_MATERIAL = ("input", "context")


def column_name(written: str) -> str:
    return " ".join(written.replace("\ufeff", "").split()).casefold()


@dataclass(frozen=True)
class Columns:
    """Names for a file's columns, in any case. None looks for the usual names.

    A `prompt` such as `subject+body` joins columns. Unless the names are `required`, a file that
    lacks them is read by the usual ones.
    """

    prompt: str | None = None
    response: str | None = None
    required: bool = True
    encoding: str | None = None
    """Of a text file that is not UTF-8 or UTF-16, such as `cp1252`."""

    def if_present(self) -> "Columns":
        return replace(self, required=False)


USUAL = Columns()


def prompt_names(columns: Columns) -> set[str]:
    parts = map(column_name, (columns.prompt or "").split("+"))
    return _names(columns.prompt, _PROMPT_NAMES) | {*filter(None, parts), *CONVERSATION_NAMES}


def response_names(columns: Columns) -> set[str]:
    return _names(columns.response, _RESPONSE_NAMES) | {*CALL_NAMES}


def known_names(columns: Columns) -> set[str]:
    return prompt_names(columns) | response_names(columns)


def named_prompt(columns: Columns, present: Collection[str]) -> list[str]:
    """The columns that the user chose for the prompt, if any."""
    whole = columns.prompt or ""
    parts = [whole] if column_name(whole) in present else whole.split("+")
    found = [_named(part, present, columns.required) for part in parts]
    return [*filter(None, found)] if all(found) else []


def usual_prompt(columns: Columns, present: Collection[str]) -> list[str]:
    """The columns that make up the prompt, in order; none if the row has no prompt."""
    free = [name for name in present if name != column_name(columns.response or "")]
    if (name := _usual("prompt", _PROMPT_NAMES, free)) is None:
        return []
    # Beside both, the material belongs to the instruction, and the prompt is made from the two.
    if name == "prompt" and "instruction" in free:
        return [name]
    # Beside the other names, an input is more often the same question in a frame.
    material = _MATERIAL if name in ("prompt", "instruction", "question") else ("context",)
    return [name, *(more for more in material if more in free)]


def find_response(columns: Columns, present: Collection[str]) -> str | None:
    free = [name for name in present if name not in named_prompt(columns, present)]
    named = _named(columns.response, present, columns.required)
    return named or _usual("response", _RESPONSE_NAMES, free)


def _named(name: str | None, present: Collection[str], required: bool) -> str | None:
    if name and column_name(name) in present:
        return column_name(name)
    if name and required:
        raise InputError(f"no column {name!r}; the row has {list(present)!s:.200}")
    return None


def _usual(role: str, groups: Sequence[Sequence[str]], present: Collection[str]) -> str | None:
    for group in groups:
        found = [name for name in group if name in present]
        if len(found) > 1:
            raise InputError(
                f'"{found[0]}" or "{found[1]}" could be the {role}; choose with --{role}-column'
            )
        if found:
            return found[0]
    return None


def _names(named: str | None, groups: Sequence[Sequence[str]]) -> set[str]:
    usual = {name for group in groups for name in group}
    return usual | {column_name(named)} if named else usual
