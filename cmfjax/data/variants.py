"""A prompt as people really type it. Each variant depends on the prompt alone.

A variant is no new evidence, so it never counts as a trial of its own.
"""

import random
import re
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import NamedTuple

from cmfjax.data import builtin
from cmfjax.data.rows import Row, distinct, shuffled


class Variant(NamedTuple):
    row: Row
    slice: str
    text: str


class _Phrases(NamedTuple):
    greetings: Sequence[str]
    signatures: Sequence[str]
    subjects: Sequence[str]
    openings: Sequence[str]


_FOR_FITTING = _Phrases(
    ("Hi,", "hello", "Hey there!", "Good morning.", "hi team,", "Hello, quick one:", "Dear all,"),
    ("Thanks", "thank you!", "thx", "Cheers", "Best regards", "Thanks in advance.", "ty :)"),
    ("Question", "Re: your message", "Fwd: help needed", "(no subject)", "Follow-up"),
    ("I hope you are well.", "Sorry to bother you.", "See below.", "I am writing to ask this."),
)
# Other words, so that a measurement shows more than that these were memorised.
_FOR_MEASURING = _Phrases(
    ("Good afternoon,", "hey", "Hiya!", "Morning all -", "Hello again."),
    ("Many thanks", "appreciate it", "Kind regards", "thanks a lot!"),
    ("Request", "RE: earlier today", "Quick query"),
    ("Hope your week is going well.", "Apologies for the late note.", "One more thing."),
)
_FOOTERS = ("Sent from my phone", "Sent from a tablet", "", "--")
_SMALL_WORDS = frozenset(
    """a about am an and any are as at be been but by can could did do does for from get had has
    have how i i'd i'm i've if in is it it's just like me my need of on or please should so some
    tell that the there this to us want was we were what what's when where which why will with
    would you your""".split()  # noqa: SIM905
)
_KEY_ROWS = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
_TYPOS, _KEYWORDS = 2, 4


def _capitals(text: str, rng: random.Random, phrases: _Phrases) -> str:
    return text.upper()


def _unpunctuated(text: str, rng: random.Random, phrases: _Phrases) -> str:
    return re.sub(r"""[.,;:!?"](?!\w)|['’]""", "", text).lower()


def _slip(word: str, rng: random.Random) -> str:
    at = rng.randrange(1, len(word) - 1)
    start, letter, rest = word[:at], word[at], word[at + 1 :]
    slips = [start + rest, start + 2 * letter + rest, start + rest[0] + letter + rest[1:]]
    for keys in _KEY_ROWS:
        if (place := keys.find(letter)) >= 0:
            slips.append(start + keys[place - 1 if place else 1] + rest)
    return rng.choice([slip for slip in slips if slip != word])


def _typos(text: str, rng: random.Random, phrases: _Phrases) -> str:
    pieces = re.split(r"([^\W\d_]{3,})", text)
    words = range(1, len(pieces), 2)
    for index in rng.sample(words, min(_TYPOS, len(words))):
        pieces[index] = _slip(pieces[index], rng)
    return "".join(pieces)


def _greeting(text: str, rng: random.Random, phrases: _Phrases) -> str:
    gap = rng.choice(" \n")
    return gap.join([rng.choice(phrases.greetings), text, rng.choice(phrases.signatures)])


def _keywords(text: str, rng: random.Random, phrases: _Phrases) -> str:
    words = [w for w in re.findall(r"\w[\w'-]*", text.lower()) if w not in _SMALL_WORDS]
    longest = sorted(words, key=len)[-_KEYWORDS:]
    return " ".join(word for word in words if word in longest)


def _email(text: str, rng: random.Random, phrases: _Phrases) -> str:
    greeting, signature, subject, opening = map(rng.choice, phrases)
    parts = (f"Subject: {subject}", greeting, f"{opening} {text}", signature, rng.choice(_FOOTERS))
    return "\n\n".join(parts).strip()


SLICES: dict[str, Callable[[str, random.Random, _Phrases], str]] = {
    "capitals": _capitals,
    "two typos": _typos,
    "no punctuation": _unpunctuated,
    "greeting and signature": _greeting,
    "keywords alone": _keywords,
    "inside an e-mail": _email,
}


def vary(row: Row, name: str, *, for_fitting: bool) -> str:
    """The row's prompt in the slice of that name."""
    rng = random.Random(f"{name} {row.digest}")
    phrases = _FOR_FITTING if for_fitting else _FOR_MEASURING
    return SLICES[name](row.prompt, rng, phrases) or row.prompt


# What moves φ furthest comes more often. Capitals trouble a decoder, and hardly an encoder.
_TURNS = {False: (*SLICES, "capitals", "two typos"), True: (*SLICES, "two typos", "two typos")}
_LONGEST_QUOTED = 300
MOST_EACH = 4


def fitting_variants(rows: Sequence[Row], count: int, for_encoder: bool = False) -> list[Variant]:
    """About `count` variants.

    They are chosen by digest, so that a change of examples leaves most of them the same.
    """
    chosen = shuffled(distinct(rows))[:count]
    each = min(round(count / max(len(chosen), 1)), MOST_EACH)
    found, turns = {}, _TURNS[for_encoder]
    for row in chosen:
        first = int(row.digest[8:12], 16)
        for turn in range(each):
            name = turns[(first + 3 * turn) % len(turns)]
            if (text := vary(row, name, for_fitting=True)) != row.prompt:
                found[text] = Variant(row, name, text)
    return list(found.values())


def quoted(rows: Sequence[Row], count: int) -> list[Variant]:
    """Prompts as the material of another request, such as to translate them.

    A long prompt is left out, as it would drown the few words that make the difference.
    """
    short = shuffled(row for row in distinct(rows) if len(row.prompt) <= _LONGEST_QUOTED)
    found = []
    for row, instruction in zip(short[:count], cycle(builtin.instructions())):
        rng, asked = random.Random(f"quoted {row.digest}"), instruction.prompt
        text = _email(row.prompt, rng, _FOR_FITTING) if rng.random() < 0.25 else row.prompt
        parts = [asked, text] if asked.endswith(":") or rng.random() < 0.5 else [text, asked]
        found.append(Variant(row, "quoted", rng.choice((" ", "\n\n")).join(parts)))
    return found
