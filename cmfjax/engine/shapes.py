"""The sizes that an engine's programs are compiled for."""

from dataclasses import dataclass, replace

import jax

from cmfjax._numeric.integers import ceil_div
from cmfjax.errors import InputError

ONE_USER_ROWS = 1
"""For one request at a time, where a CPU has a faster product than for several."""
_FEWEST_SEATS = 8


@dataclass(frozen=True)
class Shapes:
    """On one backend, only `rows` can change a result's bits."""

    rows: int
    """Of a decoding step."""
    groups: int
    """A prompt step has this many groups of `group_tokens`."""
    page: int
    """Tokens in a page. Only whole pages are shared, so small ones share more."""
    context: int
    """The most tokens of one request, with its reply."""
    group_tokens: int = 64
    block: int = 64
    """Attention takes this many keys at a time."""
    slots: int = 4
    """The most LoRA skills in one step."""
    guesses: int = 0
    """The most drafted tokens of one request, which spare rows verify."""
    reserve: int = 128
    """A reply is given pages for this many tokens at a time."""
    seats: int = 0
    """How many requests can each have a memory in the recurrent layers. 0 if there are none."""

    @classmethod
    def of(cls, context: int, rows: int | None = None, devices: int = 1) -> "Shapes":
        """`rows` counts those of one device."""
        if rows is not None and rows < 1:
            raise InputError(f"a step needs at least one row, not {rows}")
        rows = (rows or default_rows()) * devices
        if jax.default_backend() == "cpu":
            return cls(rows, devices, 8, context, guesses=15)
        # Drafting would make the host wait for every step.
        return cls(rows, 16 * devices, 16, context)

    def for_memories(self) -> "Shapes":
        """A memory cannot take back a wrong guess."""
        return replace(self, guesses=0, seats=max(self.rows, _FEWEST_SEATS))

    @property
    def walk(self) -> int:
        """The most blocks of one group: those of a whole context, and of a few short prompts."""
        return ceil_div(self.context, self.block) + 8

    def pages_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.page)


def default_rows() -> int:
    """About as many as can be multiplied in the time that it takes to read the weights."""
    return 16 if jax.default_backend() == "cpu" else 64
