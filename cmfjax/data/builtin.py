"""The data that ships with cmfjax. All of it is model-written, and the labels model-labelled."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from cmfjax.data.rows import Row

_FOLDER = Path(__file__).with_name("sets")
# Leaves the gate well above its minimum of 500, so that some prompts can be excluded.
_GATE_SHARE = 0.35
ORDERS = _FOLDER / "orders.csv"
"""A stockroom's messages, each with the tool call that it asks for. No two name the same item."""
BICYCLE = _FOLDER / "bicycle.csv"
"""Messages to a bicycle workshop, each with the part of the bicycle that it is about."""


@cache
def general_prompts() -> tuple[Row, ...]:
    """Every built-in general prompt. `src` is its topic.

    In the files, `# topic lang` opens a section, and a literal `\\n` is a line break.
    """
    rows = []
    for path in sorted(_FOLDER.glob("general-*.txt")):
        topic = lang = "?"
        for number, line in enumerate(path.read_text("utf-8").splitlines(), 1):
            if line.startswith("# "):
                _, topic, lang = line.split()
            elif line:
                prompt = line.replace("\\n", "\n")
                rows.append(Row(prompt, None, lang, topic, f"built-in {path.name}", number))
    return tuple(rows)


def general_splits() -> dict[str, list[Row]]:
    """The built-in prompts as `calibration` and `gate`."""
    parts: dict[str, list[Row]] = {"gate": [], "calibration": []}
    for row in general_prompts():
        # By its own digest, so that a prompt never changes sides between releases.
        gates = int(row.digest[:13], 16) < _GATE_SHARE * 16**13
        parts["gate" if gates else "calibration"].append(row)
    return parts


def is_excluded(row: Row, terms: Sequence[str]) -> bool:
    """Whether a term names the row's topic, or is a word or phrase in its prompt."""
    return any(
        term.casefold() == row.src
        or re.search(rf"(?<!\w){re.escape(term)}(?!\w)", row.prompt, re.IGNORECASE)
        for term in terms
    )


def chit_chat() -> list[Row]:
    """Greetings, thanks and noise, which no skill should take. They only ever fit a router."""
    return _lines("chit-chat")


def courtesies() -> list[Row]:
    """What stands around the request in an e-mail."""
    return _lines("courtesies")


def instructions() -> list[Row]:
    """Requests to do something with a text, which then is no request of its own."""
    return _lines("instructions")


def manners() -> list[Row]:
    """System prompts that change no answer. They only ever gate."""
    return _lines("manners")


def other_tasks() -> list[Row]:
    """System prompts, or first turns, under which a skill's usual answer is wrong. Likewise."""
    return _lines("other-tasks")


def _lines(name: str) -> list[Row]:
    lines = enumerate((_FOLDER / f"{name}.txt").read_text("utf-8").splitlines(), 1)
    return [Row(line, None, "?", name, f"built-in {name}.txt", n) for n, line in lines]
