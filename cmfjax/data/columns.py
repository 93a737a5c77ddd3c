"""Which of a row's columns hold its prompt and its response."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from cmfjax.errors import InputError

# Earlier groups win. Two names from one group leave the choice to the user.
_PROMPT_NAMES = (("prompt",), ("instruction",), ("text", "question", "query"), ("input", "key"))
_RESPONSE_NAMES = (("response",), ("completion", "output", "answer", "label"), ("value",))
# These come with the material that they ask about in a column of its own.
_ASKING, _MATERIAL = ("instruction", "question"), ("input", "context")


def column_name(written: str) -> str:
    return " ".join(written.replace("\ufeff", "").split()).casefold()


@dataclass(frozen=True)
class Columns:
    """Names for a file's columns, in any case. None looks for the usual names.

    Unless they are `required`, a file that lacks them is read by the usual names.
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
    return _names(columns.prompt, _PROMPT_NAMES)


def response_names(columns: Columns) -> set[str]:
    return _names(columns.response, _RESPONSE_NAMES)


def known_names(columns: Columns) -> set[str]:
    return prompt_names(columns) | response_names(columns)


def find_prompt(columns: Columns, present: Collection[str]) -> list[str]:
    """The columns that make up the prompt, in order; none if the row has no prompt."""
    free = [name for name in present if name != column_name(columns.response or "")]
    if name := _named(columns.prompt, present, columns.required):
        return [name]
    name = _usual("prompt", _PROMPT_NAMES, free)
    material = [more for more in _MATERIAL if more in free and name in _ASKING]
    return [name, *material] if name else []


def find_response(columns: Columns, present: Collection[str]) -> str | None:
    free = [name for name in present if name != column_name(columns.prompt or "")]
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
