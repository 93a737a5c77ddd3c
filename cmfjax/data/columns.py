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

    def if_present(self) -> "Columns":
        return replace(self, required=False)

    @property
    def prompt_names(self) -> set[str]:
        return _known(self.prompt, _PROMPT_NAMES)

    @property
    def names(self) -> set[str]:
        """Every name that may be read."""
        return self.prompt_names | _known(self.response, _RESPONSE_NAMES)

    def of_prompt(self, present: Collection[str]) -> list[str]:
        """The columns that make up the prompt, in order; none if the row has no prompt."""
        name = self._choose("prompt", self.prompt, self.response, _PROMPT_NAMES, present)
        if name not in _ASKING or name == column_name(self.prompt or ""):
            return [name] if name else []
        response = column_name(self.response or "")
        return [name, *(more for more in _MATERIAL if more in present and more != response)]

    def of_response(self, present: Collection[str]) -> str | None:
        return self._choose("response", self.response, self.prompt, _RESPONSE_NAMES, present)

    def has_response(self, present: Collection[str]) -> bool:
        return not _known(self.response, _RESPONSE_NAMES).isdisjoint(present)

    def _choose(
        self,
        role: str,
        named: str | None,
        taken: str | None,
        groups: Sequence[Sequence[str]],
        present: Collection[str],
    ) -> str | None:
        if named and column_name(named) in present:
            return column_name(named)
        if named and self.required:
            raise InputError(f"no column {named!r}; the row has {list(present)!s:.200}")
        for group in groups:
            found = [name for name in group if name in present and name != column_name(taken or "")]
            if len(found) > 1:
                raise InputError(
                    f'"{found[0]}" or "{found[1]}" could be the {role}; choose with --{role}-column'
                )
            if found:
                return found[0]
        return None


USUAL = Columns()


def _known(named: str | None, groups: Sequence[Sequence[str]]) -> set[str]:
    usual = {name for group in groups for name in group}
    return usual | {column_name(named)} if named else usual
